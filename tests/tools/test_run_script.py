"""What `tests/run` asks of pytest, and how it ends. A stand-in for Python records the requests."""

import os
import subprocess
from pathlib import Path

import pytest

_STAND_IN = """#!/usr/bin/env bash
[[ $2 == pytest ]] || exit 0
IFS='|' && echo "${*:9}"
status=STATUS_${EMULATE:-cpu} && exit ${!status}
"""


@pytest.fixture
def run(tmp_path):
    (python := tmp_path / "python3").write_text(_STAND_IN)
    python.chmod(0o755)

    def run(*arguments, statuses=(0, 0, 0)):
        names = "STATUS_cpu", "STATUS_gfx950", "STATUS_gfx942"
        environment = dict(zip(names, map(str, statuses), strict=True))
        environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        command = ["bash", Path(__file__).parents[1] / "run", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    ("arguments", "first", "emulated"),
    [
        ([], "not offline and not slow", "emulated and (not offline and not slow)"),
        (["-x"], "not offline and not slow|-x", "emulated and (not offline and not slow)|-x"),
        (["tests/compile"], "|tests/compile", "emulated|tests/compile"),
        (["-k", "a or b"], "|-k|a or b", "emulated|-k|a or b"),
        (["-m", "gpu or slow", "-x"], "gpu or slow|-x", "emulated and (gpu or slow)|-x"),
    ],
)
def test_the_callers_choice_reaches_every_run(run, arguments, first, emulated):
    assert run(*arguments) == (0, [first, emulated, emulated])


@pytest.mark.parametrize(
    ("statuses", "ending"),
    [((5, 5, 5), 5), ((0, 5, 5), 0), ((5, 0, 5), 0), ((1, 0, 0), 1), ((0, 0, 1), 1)],
)
def test_it_fails_if_a_run_fails_or_nothing_ran(run, statuses, ending):
    assert run(statuses=statuses)[0] == ending
