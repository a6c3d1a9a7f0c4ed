"""Tuning tables, and the `tune` and `bench` commands."""

import json
from pathlib import Path

import pytest
import torch
from cases import DEVICE, HARDWARE, assert_rows_close

from mla_decode import TuningTable, custom_kernel, dispatch, generate_input
from mla_decode.config import LaunchConfig, Tiling, offered_tilings
from mla_decode.hardware import Hardware
from mla_decode.problem import Shape
from mla_decode.table import Entry, table_entries, table_to_dict
from mla_decode.tools import bench, tune
from mla_decode.tools.cli import main
from mla_decode.tools.workload import Workload, task_answer

VERSION_1 = Path(__file__).with_name("table_version_1.json")
TUNE = ["tune", "--shape", "2x40", "--format", "bf16", "-o"]


@pytest.fixture
def two_candidates(monkeypatch):
    """Leaves `tune` one and two workers to choose from, and has the second take less time."""
    tiling = offered_tilings("bf16", HARDWARE.arch)[0]
    monkeypatch.setattr(tune, "candidates", lambda *_: [LaunchConfig(tiling, n) for n in (1, 2)])
    times = iter([9.0, 5.0] * 9)
    monkeypatch.setattr(tune, "microseconds", lambda call, device: next(times))


def _workers(path):
    return {entry["batch"]: entry["workers"] for entry in json.loads(path.read_text())["entries"]}


def test_a_version_1_table_opens_whole():
    table = TuningTable.load(VERSION_1)
    assert table_to_dict(table) == json.loads(VERSION_1.read_text())
    assert table_entries(table, Hardware("AMD Instinct MI355X", "gfx950", 256))[1].choice == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "t.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert table_to_dict(TuningTable.load(path)) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2; upgrade"),
        ('"entries"', '"entires"', "'entries' is missing"),
        ('"splits": 16', '"splits": 0', "'splits' must be above 0"),
        ('"splits": 16', '"splits": "16"', "'splits' must be of type int"),
        ('"tile": 64', '"tile": 63', "gfx950 has no Tiling"),
        ('"fp8"', '"fp7"', "unknown 'fp7'"),
        ('"aiter"', '"other"', "unknown 'other'"),
        ("]", "", "Expecting"),
    ],
)
def test_a_damaged_table(tmp_path, old, new, message):
    (path := tmp_path / "t.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"t.json is not a usable tuning table: .*{message}"):
        TuningTable.load(path)


def test_a_table_for_another_device():
    table = TuningTable(Hardware("Other GPU", "sm_80", 108), [])
    with pytest.raises(ValueError, match="tuned on Other GPU"):
        custom_kernel(generate_input(1, 1, 4), table=table)


def test_a_table_overrides_its_own_shapes_alone():
    choice = LaunchConfig(Tiling("portable", 32, 16, 4, 2), 3)
    table = TuningTable(HARDWARE, [Entry(Shape("bf16", 16, 1, 2, 40), choice, 1.0)])
    tuned, other = Workload(2, 40, "bf16", 16, 1), Workload(2, 41, "bf16", 16, 1)
    assert dispatch.choose_launch(tuned.problem, None, table).choice == choice
    assert dispatch.choose_launch(other.problem, None, table).choice != choice
    assert_rows_close(custom_kernel(tuned.data, table=table), task_answer(tuned.data, "bf16"))


def test_opt_in_arithmetic_is_tried_only_when_allowed():
    problem, mi355x = Workload(2, 40, "mxfp4", 16, 1).problem, Hardware("MI355X", "gfx950", 256)
    for allowed in ([], ["hardware-mxfp4"]):
        tried = {
            choice.tiling.arithmetic for choice in tune.candidates(problem, mi355x, None, allowed)
        }
        assert tried == {"exact", *allowed}


def test_tune_tries_one_worker_for_each_sequence():
    problem, h100 = Workload(100, 130, "fp8", 16, 1).problem, Hardware("H100", "sm_90", 132)
    tried = list(tune.candidates(problem, h100, "triton", []))
    assert LaunchConfig(offered_tilings("fp8", "sm_90")[0], 100) in tried


def test_tune_keeps_the_fastest_and_earlier_shapes(two_candidates, tmp_path):
    path = tmp_path / "t.json"
    assert main([*TUNE, str(path)]) == 0
    assert main([*TUNE, str(path), "--shape", "1x9"]) == 0
    assert main(["tune", "--shape", "3x9", "--format", "bf16", "-o", str(path)]) == 0
    assert _workers(path) == {1: 2, 2: 2, 3: 2}
    assert main(["bench", "--shape", "2x40", "--format", "bf16", "--table", str(path)]) == 0


def test_tune_drops_a_wrong_candidate(two_candidates, monkeypatch, tmp_path):
    def wrong_with_two_workers(data, table):
        return custom_kernel(data, table=table) * table._entries[0].choice.workers

    monkeypatch.setattr(tune, "custom_kernel", wrong_with_two_workers)
    assert main([*TUNE, str(tmp_path / "t.json")]) == 0
    assert _workers(tmp_path / "t.json") == {2: 1}


def test_an_interrupted_tune_leaves_the_table_whole(two_candidates, monkeypatch, tmp_path):
    path = tmp_path / "t.json"
    main([*TUNE, str(path)])
    before = path.read_bytes()

    def half_written(self, text, **options):
        self.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", half_written)
    assert main([*TUNE, str(path)]) == 130
    assert path.read_bytes() == before


def test_tune_does_not_overwrite_another_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("{}")
    assert main([*TUNE, str(path)]) == 2
    assert path.read_text() == "{}" and "not a usable tuning table" in capsys.readouterr().err


def test_bench_reports_and_saves(tmp_path, capsys):
    path = tmp_path / "out.json"
    assert main(["bench", "--shape", "2x40", "1,1K", "--format", "MXFP4", "--json", str(path)]) == 0
    saved, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert [(row["batch"], row["kv_len"]) for row in saved["shapes"]] == [(2, 40), (1, 1024)]
    assert all(0 < row["error"] < 5e-3 for row in saved["shapes"])
    assert saved["device"] in printed and "geomean" in printed


@pytest.mark.parametrize("value", [0, torch.nan])
def test_bench_fails_on_a_wrong_result(monkeypatch, capsys, value):
    monkeypatch.setattr(bench, "custom_kernel", lambda *a, **k: torch.tensor(value, device=DEVICE))
    assert main(["bench", "--shape", "1x9"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--shape", "4"], "not BATCHxLENGTH"),
        (["bench", "--shape", "0x8"], "above 0"),
        (["bench", "--json", "missing/out.json"], "not a folder"),
        (["bundle", "-o", "."], "is a folder"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
