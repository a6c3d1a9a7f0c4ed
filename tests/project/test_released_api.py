"""What earlier releases offered is still there, and the package keeps its shape."""

import ast
import inspect
import json
from pathlib import Path

import pytest

import mla_decode
import submission
import task
from mla_decode.tools import cli

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((Path(__file__).with_name("released_api.json")).read_text())
LAYERS = [
    "core", "formats", "problem", "kernels", "runtime", "api", "leaderboard", "reference",
    "flash_mla", "indexer", "deep_gemm", "tools", "__init__", "__main__", "integrations",
]  # fmt: skip


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_names_and_keywords(name):
    """Each parameter as `name`, `name=default` or, if it is keyword-only, with a `*` before it."""
    found = mla_decode
    for part in name.split("."):
        assert not inspect.ismodule(found) or part in found.__all__
        found = getattr(found, part)
    now = {
        ("*" if p.kind == p.KEYWORD_ONLY else "") + p.name: p
        for p in inspect.signature(found).parameters.values()
    }
    for place, released in enumerate(RELEASED["signatures"][name]):
        key, _, default = released.partition("=")
        assert key.startswith("*") or list(now)[place] == key
        assert not default or repr(now[key].default) == default
    added = [
        p
        for key, p in now.items()
        if key not in [r.split("=")[0] for r in RELEASED["signatures"][name]]
    ]
    assert all(
        p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in added
    )


@pytest.mark.parametrize("line", RELEASED["commands"])
def test_flags(line):
    assert cli._parser().parse_args(line.split()).command == line.split()[0]


def test_the_keys_that_bench_saves(tmp_path):
    assert cli.main(["bench", "--shape", "1x9", "--json", str(tmp_path / "out.json")]) == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    for part, keys in zip(
        (saved, saved["shapes"][0], saved["geomean"]), RELEASED["bench"], strict=True
    ):
        assert part.keys() >= set(keys)
    assert saved["shapes"][0]["backend"] in ("torch", "triton", "aiter")


def test_entry_points():
    assert 'mla-decode = "mla_decode.tools.cli:main"' in (ROOT / "pyproject.toml").read_text()
    assert submission.custom_kernel is mla_decode.custom_kernel
    assert task.TestSpec.__annotations__.keys() == {"batchsize", "qseqlen", "kvseqlen", "seed"}
    assert (task.input_t.__origin__, task.output_t.__name__) == (tuple, "Tensor")


def test_imports_run_one_way():
    package = ROOT / "mla_decode"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                assert LAYERS.index(node.module.split(".")[0]) <= LAYERS.index(parts[0]), path
