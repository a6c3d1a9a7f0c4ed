"""The settings at the top of the single file, as a competitor edits them."""

import json
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

from mla_decode import TuningTable, generate_input, quantize_fp8
from mla_decode.leaderboard.bundle import bundle
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from tests.support.cases import assert_rows_close, task_answer

STORED_TABLE = Path(__file__).parents[1] / "runtime/tables/version_1.json"
FIRST_ROW = '(4, 1024, "aiter", 16),'
SHOW = "SHOW_KERNEL = False", "SHOW_KERNEL = True"


@pytest.fixture(scope="module")
def aiter_file():
    return bundle(None, "aiter", None)


@pytest.fixture(scope="module")
def default_file():
    return bundle(None, None, None)


def _task(kv_len=1024):
    data = generate_input(4, 1, kv_len, formats=["bf16"])
    cache = quantize_fp8(data[1]["bf16"], dtype=torch.float8_e4m3fn)
    data[1]["fp8"] = cache.data, cache.scale
    return data


def _shown(submission, data, capsys):
    """What the file says of a call. It is not run, since Gluon cannot be interpreted."""
    submission.show_kernel(data, submission.KV_FORMAT, submission.BACKEND, submission.SPLIT_TABLE)
    return capsys.readouterr().err.strip().partition(": ")[2]


def test_a_new_file_has_the_packages_splits(aiter_file, load):
    splits = [16, 24, 8, 8, 4, 4, 1, 1]
    rows = [(*shape, "aiter", n) for shape, n in zip(BENCHMARK_SHAPES, splits, strict=True)]
    assert load(aiter_file).SPLITS == rows


@pytest.mark.parametrize("generation", ["pinned", "newest"])
@pytest.mark.parametrize(("splits", "pieces"), [(1, 4), (2, 8), (10**12, 128)])
def test_an_edited_count_reaches_aiter(aiter_file, load, on_mi355x, generation, splits, pieces):
    submission = load(aiter_file, (FIRST_ROW, f'(4, 1024, "aiter", {splits}),'))
    model, data = on_mi355x(submission, generation), _task()
    assert_rows_close(submission.custom_kernel(data), task_answer(data, "fp8"), 5e-2)
    ((plan, _),) = submission.AITER_PLANS._plans.values()
    assert plan.work_indptr[-1] == pieces
    assert model.calls == ["plan", "stage1", "reduce"][: 2 + (splits > 1)]


def test_it_says_each_shapes_kernel_once_and_only_on_request(aiter_file, load, on_mi355x, capsys):
    said = []
    for submission in load(aiter_file), load(aiter_file, SHOW):
        on_mi355x(submission)
        for kv_len in 1024, 49, 49:
            submission.custom_kernel(_task(kv_len))
        said.append(capsys.readouterr().err.splitlines())
    assert said[0] == []
    assert said[1] == [
        "batch 4, kv_len 1024, fp8: kernel aiter, splits 16",
        "batch 4, kv_len 49, fp8: kernel aiter, splits 2",
    ]


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        ((FIRST_ROW, '(4, 1024, "gfx950", 12), ' + FIRST_ROW), "kernel gfx950, splits 12"),
        ((FIRST_ROW, '[4, 1024, "gfx950", None],'), "kernel gfx950, splits 32"),
        ((FIRST_ROW, '(4, 1024, "gfx950", 3, {"heads": 8}),'), "kernel aiter, splits 9"),
        ((FIRST_ROW, '(4, 1024, "torch", None),'), "kernel torch"),
        (("BACKEND = None", 'BACKEND = "triton"'), "kernel gfx950, splits 32"),
        (("KV_FORMAT = None", 'KV_FORMAT = "bf16"'), "kernel gfx950, splits 64"),
    ],
)
def test_an_edit_changes_the_kernel(default_file, load, on_mi355x, capsys, edit, shown):
    submission = load(default_file, edit)
    submission.preview_kernels(submission.KV_FORMAT, submission.BACKEND, submission.SPLIT_TABLE)
    assert capsys.readouterr().out.splitlines()[1].endswith(f": {shown}")
    on_mi355x(submission := load(default_file, edit))
    assert _shown(submission, _task(), capsys) == shown


def test_run_as_a_script_it_lists_every_shape(aiter_file, tmp_path, capsys):
    (tmp_path / "submission.py").write_text(aiter_file, encoding="utf-8")
    names = runpy.run_path(str(tmp_path / "submission.py"), run_name="__main__")
    assert names["import_aiter"].cache_info().misses == 0  # the server does this before each run
    title, *lines = capsys.readouterr().out.splitlines()
    assert "valid" in title and len(lines) == 8
    assert lines[1] == "batch 4, kv_len 8192, fp8: kernel aiter, splits 24"


def test_the_format_is_the_one_that_is_read(load):
    data = generate_input(2, 1, 30)
    submission = load(bundle("mxfp4", "torch", None))
    assert_rows_close(submission.custom_kernel(data), task_answer(data, "mxfp4"))
    assert_rows_close(submission.custom_kernel(data, kv_format="fp8"), task_answer(data, "fp8"))


def test_without_aiter_it_warns_once_and_takes_the_packages_next_kernel(
    default_file, load, on_mi355x, monkeypatch, capsys
):
    on_mi355x(submission := load(default_file))
    monkeypatch.setitem(sys.modules, "aiter", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kv_len in 1024, 300:
            assert _shown(submission, _task(kv_len), capsys).startswith("kernel gfx950")
    (warning,) = caught
    assert re.search("aiter does not import.*'gfx950'", str(warning.message))


def _row(text):
    return FIRST_ROW, text + ","


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("KV_FORMAT = None", 'KV_FORMAT = "FP8"'), "KV_FORMAT must be one of.*not 'FP8'"),
        (("KV_FORMAT = None", 'KV_FORMAT = "bf16"'), "KV_FORMAT is 'bf16', but BACKEND"),
        (('BACKEND = "aiter"', 'BACKEND = "triton"'), "BACKEND must be one of.*in this file"),
        (("SHOW_KERNEL = False", 'SHOW_KERNEL = "no"'), "SHOW_KERNEL must be"),
        (("]\n\n# True", "][0][0]\n\n# True"), "SPLITS must be a list"),
        (_row('4, 1024, "aiter", 16'), "SPLITS, row 4: a row must be"),
        (_row("(4, 1024, 16)"), r"SPLITS, row \(4, 1024, 16\): a row must be"),
        (_row('(4, 1024, "aiter", 0)'), "SPLITS.*splits must be a whole number above 0, not 0"),
        (_row('(4, 1024, "aiter", -1)'), "SPLITS.*splits must be"),
        (_row('(4, 1024, "aiter", 32 / 2)'), "SPLITS.*splits must be"),
        (_row('(4, "1k", "aiter", 16)'), "SPLITS.*kv_len must be"),
        (_row('(4, 1024, "gfx950", 16)'), r"SPLITS.*kernel must be one of \('aiter',\)"),
        (_row('(4, 1024, ["aiter"], 16)'), "SPLITS.*kernel must be"),
        (_row('(4, 8192, "aiter", 16)'), "SPLITS.*24.*an earlier row"),
        (_row('(4, 1024, "aiter", 16, 8)'), "SPLITS.*fifth item"),
        (_row('(4, 1024, "aiter", 16, {"head": 8})'), "SPLITS.*fifth item"),
        (_row('(4, 1024, "aiter", 16, {"kv_format": "fp7"})'), "SPLITS.*kv_format must be"),
        (_row('(4, 1024, "aiter", 16, {"tiling": (64, 16)})'), "SPLITS.*tiling must be"),
    ],
)
def test_a_wrong_edit_is_named(aiter_file, load, edit, message):
    with pytest.raises(ValueError, match=message):
        load(aiter_file, edit)


def test_a_mistyped_shape_gets_a_warning(aiter_file, load):
    with pytest.warns(UserWarning, match="SPLITS, row .4, 1042.*no such shape"):
        load(aiter_file, _row('(4, 1042, "aiter", 16)'))


def test_a_tables_winners_become_rows(load, on_mi355x, tmp_path):
    """The stored table has the portable kernel win at (4, 1024), and lists no other shape."""
    document = json.loads(STORED_TABLE.read_text())
    document["entries"][0]["workers"] = 2
    (tmp_path / "t.json").write_text(json.dumps(document))
    text, data = bundle(None, None, TuningTable.load(tmp_path / "t.json")), _task()

    submission = load(text)
    assert [row[:4] for row in submission.SPLITS[:2]] == [
        (4, 1024, "portable", 2),
        (4, 8192, "aiter", 24),
    ]
    on_mi355x(submission, name="another")
    with pytest.raises(ValueError, match=r"TUNED_ON is 'AMD Instinct MI355X', but.*'another'"):
        submission.custom_kernel(data)

    submission = load(text, ("TUNED_ON = ", "TUNED_ON = None  # "))
    model = on_mi355x(submission, name="another")
    assert_rows_close(submission.custom_kernel(data), task_answer(data, "fp8"))
    assert model.calls == []
