"""`mla-decode info` and `--version`."""

import re

import pytest
import torch
import triton

import mla_decode
from mla_decode.runtime.registry import KERNELS
from mla_decode.tools.cli import main


def _verdicts(printed):
    rows = re.findall(r"^  (\S+) .*? (CHOSEN.*|refuses: .*|could run it.*)$", printed, re.MULTILINE)
    assert [name for name, _ in rows] == [kernel.name for kernel in KERNELS]
    return dict(rows)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mla-decode {mla_decode.__version__}\n"


def test_info_gives_the_versions_the_choice_and_each_refusal(pretend, capsys):
    pretend("sm_80", 108, "NVIDIA A100")
    assert main(["info", "--shape", "2x90", "--model", "kimi-k2", "--tp", "8"]) == 0
    printed = capsys.readouterr().out
    for fact in mla_decode.__version__, torch.__version__, triton.__version__, "sm_80, 108 SMs":
        assert fact in printed
    assert "decode: 2x90, fp8, 8 heads, paged, page size 64" in printed
    verdicts = _verdicts(printed)
    assert re.match(r"CHOSEN: exact, tile \d+, 16 rows", verdicts["portable"])
    assert verdicts["aiter"] == "refuses: it needs a gfx950 or gfx942 GPU, not sm_80"
    assert verdicts["torch"] == "could run it, but another is preferred"


def test_info_lists_the_refusals_when_the_backend_cannot_run_the_call(pretend, capsys):
    pretend("sm_80")
    assert main(["info", "--shape", "2x90", "--backend", "aiter"]) == 2
    printed = capsys.readouterr()
    assert "CHOSEN" not in printed.out and "cannot run this call" in printed.err
    assert _verdicts(printed.out)["portable"] == "could run it, but is not of backend aiter"
