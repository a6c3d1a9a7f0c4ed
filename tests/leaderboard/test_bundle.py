"""The leaderboard's single file in each of its forms: its rules, its text and its numbers."""

import ast
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mla_decode import TuningTable, generate_input
from mla_decode.core.device import Device
from mla_decode.kernels.interface import Config
from mla_decode.leaderboard import bundle as bundler
from mla_decode.leaderboard.bundle import contents
from mla_decode.leaderboard.bundle.trimming import without_prose
from mla_decode.leaderboard.bundle.upload import MOST_PACKED_CHARACTERS, packed_size
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from mla_decode.problem.call import Shape
from mla_decode.runtime.tuning import Entry
from mla_decode.tools.cli import main
from tests.support.cases import TASK_FORMATS, assert_rows_close, task_answer

ROOT = Path(__file__).parents[2]


def _full_table(device=contents.MI355X):
    """What `tune` can leave for all three formats: an entry for each kernel at each shape."""
    entries = []
    for kv_format in TASK_FORMATS:
        configs = [
            Config(kernel.name, tiling, 256)
            for kernel in contents.kernels_of_backend("triton")
            for tiling in kernel.tilings(kv_format, device)[:1]
        ]
        for batch, kv_len in BENCHMARK_SHAPES:  # the Triton kernels win by turns, behind aiter
            shape, times = Shape(kv_format, 16, 1, batch, kv_len), (1 + batch % 3, 2.5)
            entries += [Entry(shape, *timed) for timed in zip(configs, times, strict=False)]
            if kv_format == "fp8" and device.arch.startswith("gfx"):
                entries.append(Entry(shape, Config("aiter", None, 8), 0.5))
    return TuningTable(device, entries)


# The arguments of `bundle`, and a pattern of the kernels that the file then has.
FORMS = {
    "default": ((None, None, None), "aiter gfx950 torch"),
    "aiter": ((None, "aiter", None), "aiter"),
    "aiter-dynamic": (("fp8", "aiter-dynamic", _full_table()), "aiter"),
    "triton": ((None, "triton", None), "gfx950 portable"),
    "gfx950": (("mxfp4", "gfx950", None), "gfx950"),
    "portable": ((None, "portable", None), "portable"),
    "torch": ((None, "torch", None), "torch"),
    "bf16": (("bf16", None, None), "gfx950 torch"),
    "tuned": ((None, None, _full_table()), "aiter gfx950 (portable|torch)"),  # as room allows
    "tuned-elsewhere": ((None, None, _full_table(Device("A100", "sm_80", 108))), "portable"),
}
MAIN_FORMS = "default", "aiter", "triton", "tuned"  # between them they have all the code
each_form = pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.slow] * (f not in MAIN_FORMS)) for f in FORMS]
)


@functools.cache
def _text(form):
    return bundler.bundle(*FORMS[form][0])


def _kernels(submission):
    return " ".join(dict.fromkeys(kernel.name for kernel in submission.KERNELS))


def _code(text):
    return ast.dump(ast.parse(without_prose(text)))


@each_form
def test_each_form_keeps_the_leaderboards_rules(form, load):
    text = _text(form)
    assert text.startswith("#!POPCORN leaderboard amd-mixed-mla\n#!POPCORN gpu MI355X\n")
    assert "stream" not in text.lower() and "\t" not in text
    room = bundler.ROOM_FOR_ROWS if form == "tuned" else bundler.ROOM_FOR_EDITS
    assert packed_size(text) + room <= MOST_PACKED_CHARACTERS
    assert re.fullmatch(FORMS[form][1], _kernels(load(text)))

    tree = ast.parse(text)
    first_function = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    assert first_function.name == "custom_kernel" and first_function.lineno < 80
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {node.names[0].name for node in ast.walk(tree) if isinstance(node, ast.Import)}
    outside = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert outside <= {"aiter", "torch", "triton"}

    pytest.importorskip("kernelguard")
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    verdict = json.loads(subprocess.check_output(command, input=text.encode()))
    assert (verdict["classification"], verdict["should_filter"]) == ("valid", False)


def test_a_file_that_is_short_of_room_loses_only_prose_and_from_its_end(monkeypatch):
    whole = _text("aiter")
    assert "the rest has no docstrings" not in whole
    monkeypatch.setattr(bundler, "MOST_PACKED_CHARACTERS", packed_size(whole) + 1_000)
    short = bundler.bundle(*FORMS["aiter"][0])
    before, after = short.split("# ======== To fit the server's limit")
    assert packed_size(short) <= packed_size(whole) + 1_000 - bundler.ROOM_FOR_EDITS
    assert whole.startswith(before) and '"""Quantizes Q' in before and '"""' not in after
    assert _code(short) == _code(whole)


def test_a_table_whose_winners_do_not_fit_loses_the_rarer_exact_kernel(load, monkeypatch):
    room = packed_size(without_prose(_text("default"))) + 3_000
    monkeypatch.setattr(bundler, "MOST_PACKED_CHARACTERS", room)
    with pytest.warns(UserWarning, match="lacks 'portable'"):
        submission = load(bundler.bundle(*FORMS["tuned"][0]))
    assert _kernels(submission) == "aiter gfx950 torch"
    assert [row[2] for row in submission.SPLITS].count("gfx950") == 24


def test_what_is_left_out_raises_and_a_method_that_is_needed_is_not_left_out(load, monkeypatch):
    submission = load(_text("aiter"))
    with pytest.raises(NotImplementedError, match="left out"):
        submission.check_index_values(None, None)
    monkeypatch.setattr(contents, "UNUSED_METHODS", (*contents.UNUSED_METHODS, "plan_for"))
    with pytest.raises(ValueError, match=r"uses \['plan_for'\]"):
        bundler.bundle(None, "aiter", None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format bf16 --backend aiter", "needs format fp8"),
        ("--backend hopper", "has no kernel for the leaderboard's GPU"),
    ],
)
def test_flags_that_no_file_could_serve(flags, message, tmp_path, capsys):
    assert main(["bundle", "-o", str(tmp_path / "submission.py"), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_table_is_not_overwritten(tmp_path, capsys):
    (table := tmp_path / "t.json").write_text(before := _full_table()._text)
    (tmp_path / "link.py").symlink_to(table)
    assert main(["bundle", "--table", str(table), "-o", str(tmp_path / "link.py")]) == 2
    assert table.read_text() == before and "is the table" in capsys.readouterr().err


def test_a_tables_text_stays_text(load):
    name = '"""\'\nimport os  # {rows} \\'
    table = _full_table(contents.MI355X._replace(name=name))
    assert load(bundler.bundle(None, "aiter", table)).TUNED_ON == name
    with pytest.raises(ValueError, match="leaderboard rejects"):
        bundler.bundle(None, "aiter", _full_table(contents.MI355X._replace(name="UpStream")))


def _ragged_inputs():
    return [generate_input(3, [1, 2, 1], [130, 2, 0], formats=[name]) for name in TASK_FORMATS]


def _check_apart_from_the_package(text, inputs, folder):
    (folder / "submission.py").write_text(text, encoding="utf-8")
    torch.save(inputs, folder / "inputs.pt")
    subprocess.run([sys.executable, "-m", "tests.support.run_bundle", folder], cwd=ROOT, check=True)
    for data, out in zip(inputs, torch.load(folder / "outputs.pt"), strict=True):
        assert_rows_close(out, task_answer(data, next(iter(data[1]))))


def test_numbers_on_triton(tmp_path):
    inputs = _ragged_inputs()
    inputs += [(q * 12, *rest) for q, *rest in inputs]
    _check_apart_from_the_package(_text("triton"), inputs, tmp_path)


def test_the_default_runs_on_any_device(tmp_path):
    _check_apart_from_the_package(_text("default"), _ragged_inputs(), tmp_path)
