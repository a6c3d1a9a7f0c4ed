"""Every Python snippet in the docs runs, and so do the examples. Every link leads somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import DEVICE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(_snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path):
    """The snippets hold their own assertions."""
    script = tmp_path / "page.py"
    script.write_text("\n".join(_snippets(page)), encoding="utf-8")
    assert "assert " in script.read_text(encoding="utf-8")
    runpy.run_path(str(script))


def _anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"


def test_the_deepseek_layer_matches_transformers():
    example = runpy.run_path(str(ROOT / "docs/examples/deepseek_layer.py"))
    with DEVICE:
        errors = example["errors_by_format"]()
    limits = {"bf16": 8e-3, "fp16": 8e-3, "fp8": 8e-2, "mxfp4": 0.3}
    assert all(errors[name] < limit for name, limit in limits.items()), errors


def test_two_gloo_ranks_match_the_unsharded_result():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.check_output(
        [*launch, "--local-addr=127.0.0.1", "docs/examples/sharded_context.py"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        timeout=120,
    )
    errors = re.findall(r"rank \d: (\S+) from", printed)
    assert len(errors) == 2 and all(float(error) < 5e-3 for error in errors)
