"""The `tune` and `bench` commands."""

import json
import weakref
from pathlib import Path

import pytest
import torch

from devtools.offline import example_problem
from mla_decode import custom_kernel
from mla_decode.kernels.interface import Config, Tiling
from mla_decode.kernels.portable import PortableKernel
from mla_decode.leaderboard.bundle import bundle
from mla_decode.runtime.dispatch import choose
from mla_decode.tools import tune, workload
from mla_decode.tools.cli import main
from mla_decode.tools.models import MODELS
from tests.support.cases import DEVICE, GPU

TUNE = ["tune", "--shape", "2x40", "--format", "bf16", "-o"]


@pytest.fixture
def two_candidates(monkeypatch):
    """Leaves `tune` one and two partitions to choose from, and has the second take less time."""
    choices = [(PortableKernel(), Config("portable", Tiling(32, 16, 4, 2), n)) for n in (1, 2)]
    monkeypatch.setattr(tune, "candidates", lambda *_: choices)
    times = iter([9.0, 5.0] * 9)
    monkeypatch.setattr(tune, "microseconds", lambda call, device: next(times))


def _workers(path):
    return {entry["batch"]: entry["workers"] for entry in json.loads(path.read_text())["entries"]}


def test_opt_in_arithmetic_is_tried_only_when_allowed():
    for allowed in ([], ["hardware-mxfp4"]):
        tried = tune.candidates(example_problem("gfx950", "mxfp4"), allowed)
        assert {config.tiling.arithmetic for _, config in tried} == {"exact", *allowed}


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "gfx950"])
@pytest.mark.parametrize("heads", [16, 17, 32, 33, 128])
def test_tune_tries_the_default(arch, heads):
    problem = example_problem(arch, "fp8", "paged", heads)
    problem.shape = problem.shape._replace(batch=48, kv_len=4096)
    assert choose(problem, None) in tune.candidates(problem, [])


def test_tune_tries_one_partition_for_each_sequence():
    problem = example_problem("sm_90", "fp8")
    problem.shape = problem.shape._replace(batch=100, kv_len=130)
    tried = [config for _, config in tune.candidates(problem, [])]
    assert Config("hopper", Tiling(16, 16, 12, 3), 100) in tried


def test_tune_keeps_the_fastest_and_earlier_shapes(two_candidates, tmp_path, capsys):
    path = tmp_path / "t.json"
    assert main([*TUNE, str(path)]) == 0
    assert main([*TUNE, str(path), "--shape", "1x9"]) == 0
    assert main(["tune", "--shape", "3x9", "--format", "bf16", "-o", str(path)]) == 0
    assert _workers(path) == {1: 2, 2: 2, 3: 2}
    for shape, matched in ("2x40", True), ("2x41", False):
        capsys.readouterr()
        assert main(["bench", "--shape", shape, "--format", "bf16", "--table", str(path)]) == 0
        assert ("no entry for this call" not in capsys.readouterr().err) == matched


def test_tune_writes_version_2_for_a_sparse_call(two_candidates, tmp_path):
    flags = ["--shape", "1x40", "--model", "deepseek-v3.2", "--tp", "8", "--topk", "24"]
    assert main(["tune", *flags, "-o", str(path := tmp_path / "t.json")]) == 0
    assert json.loads(path.read_text())["version"] == 2
    assert main(["bench", *flags, "--table", str(path), "--json", str(tmp_path / "out.json")]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["shapes"][0]["tuned"]


@pytest.mark.parametrize("only_when_peaked", [False, True])
def test_tune_drops_a_wrong_candidate(two_candidates, monkeypatch, tmp_path, only_when_peaked):
    def wrong_with_two_partitions(data, table):
        spared = only_when_peaked and data[0].float().std() < 4
        return custom_kernel(data, table=table) * (1 if spared else table._entries[0][1].partitions)

    monkeypatch.setattr(workload, "custom_kernel", wrong_with_two_partitions)
    assert main([*TUNE, str(tmp_path / "t.json")]) == 0
    assert _workers(tmp_path / "t.json") == {2: 1}


def test_an_interrupted_tune_keeps_the_shapes_that_it_finished(
    two_candidates, monkeypatch, tmp_path, capsys
):
    path, write_text = tmp_path / "t.json", Path.write_text

    def half_written_the_second_time(self, text, **options):
        write_text(self, text[: 20 if path.exists() else None], **options)
        if path.exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", half_written_the_second_time)
    assert main([*TUNE, str(path), "--shape", "1x9"]) == 130
    assert _workers(path) == {2: 2} and list(tmp_path.iterdir()) == [path]
    assert "Saved 1 of 2 shapes" in capsys.readouterr().out


def test_tune_writes_through_a_link(two_candidates, tmp_path):
    (link := tmp_path / "link.json").symlink_to(target := tmp_path / "t.json")
    assert main([*TUNE, str(link)]) == 0
    assert link.is_symlink() and _workers(target) == {2: 2}


def test_tune_names_an_arithmetic_that_it_cannot_try(two_candidates, tmp_path, capsys):
    assert main([*TUNE, str(tmp_path / "t.json"), "--allow", "Native-FP8"]) == 0
    assert "Ignoring --allow native-fp8" in capsys.readouterr().err


def test_bundle_names_a_table_that_it_has_no_use_for(two_candidates, tmp_path, capsys):
    table = str(tmp_path / "t.json")
    assert main([*TUNE, table]) == 0
    for kv_format, ignored in ("bf16", False), ("mxfp4", True):
        flags = ["--format", kv_format, "--backend", "portable", "--table", table]
        assert main(["bundle", *flags, "-o", "-"]) == 0
        assert ("Ignoring the entries of --table" in capsys.readouterr().err) == ignored


def test_a_dash_is_standard_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--shape", "1x9", "--json", "-"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["shapes"][0]["correct"] and "geomean" in printed.err
    assert main(["bundle", "--backend", "torch", "-o", "-"]) == 0
    assert capsys.readouterr().out == bundle(None, "torch", None)
    assert main([*TUNE, "-"]) == 2 and "--output must be a file" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_tune_does_not_overwrite_another_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("{}")
    assert main([*TUNE, str(path)]) == 2
    assert path.read_text() == "{}" and "not a usable tuning table" in capsys.readouterr().err


def test_bench_reports_and_saves(tmp_path, capsys):
    path = tmp_path / "out.json"
    assert main(["bench", "--shape", "2x40", "1,1K", "--format", "MXFP4", "--json", str(path)]) == 0
    saved, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert [(row["batch"], row["kv_len"]) for row in saved["shapes"]] == [(2, 40), (1, 1024)]
    assert all(0 < error < 5e-3 for row in saved["shapes"] for error in row["errors"].values())
    assert saved["device"] in printed and "geomean" in printed
    if not GPU.is_gpu:
        assert "torch backend ran on a CPU" in printed and "GB/s" not in printed


@pytest.mark.parametrize(
    "flags",
    [
        f"--model {name} --tp 8 --topk 48" if "topk" in fields else f"--model {name} --tp 8"
        for name, fields in MODELS.items()
    ]
    + [
        "--format v4.1-fp8 --topk 16 --extra-format v4.1-fp4 --extra-topk 70 --sink --q-len 2",
        "--format fp16 --key-width 320 --addressing indices --ragged",
        "--format mxfp4 --page-size 16 --table-width 40 --ragged --backend portable",
    ],
)
def test_bench_reaches_every_kind_of_call(flags):
    assert main(["bench", "--shape", "3x60", *flags.split()]) == 0


@pytest.mark.parametrize("value", [0, torch.nan])
def test_bench_fails_on_a_wrong_result(monkeypatch, capsys, value):
    monkeypatch.setattr(
        workload, "custom_kernel", lambda *a, **k: torch.tensor(value, device=DEVICE)
    )
    assert main(["bench", "--shape", "1x9"]) == 1
    assert "WRONG" in capsys.readouterr().out


BENCHES = pytest.mark.parametrize(
    "flags", ["", "--step --model glm-5 --heads 2 --index-heads 4 --topk 32"], ids=["alone", "step"]
)


def _fail_at_three_sequences(monkeypatch, error):
    def reference(q, *arguments, **keywords):
        if len(q) == 3:
            raise error
        return real(q, *arguments, **keywords)

    real = workload.reference_decode
    monkeypatch.setattr(workload, "reference_decode", reference)


@BENCHES
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("Tried to allocate 9 GiB"), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")],
    ids=["allocator", "driver"],
)
def test_bench_keeps_the_shapes_that_fit_in_memory(flags, error, monkeypatch, tmp_path, capsys):
    _fail_at_three_sequences(monkeypatch, error)
    command = ["bench", *flags.split(), "--json", str(path := tmp_path / "out.json"), "--shape"]
    assert main([*command, "3x50"]) == 2
    assert "every shape ran out of memory" in capsys.readouterr().err and not path.exists()

    assert main([*command, "1x40", "3x50", "2x60"]) == 2
    saved, printed = json.loads(path.read_text()), capsys.readouterr()
    assert [row["kv_len"] for row in saved["shapes"]] == [40, 60]
    assert saved["out_of_memory"] == [{"batch": 3, "kv_len": 50}]
    table = [line.split()[:2] for line in printed.out.splitlines()]
    assert ["1", "40"] in table and ["2", "60"] in table and ["3", "50"] not in table
    assert str(error) in printed.err and "out of memory at 3x50" in printed.err


def test_bench_does_not_take_another_error_for_lack_of_memory(monkeypatch):
    _fail_at_three_sequences(monkeypatch, RuntimeError("an illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal"):
        main(["bench", "--shape", "1x40", "3x50"])


@BENCHES
def test_bench_holds_one_cache_at_a_time(flags, monkeypatch):
    def make_cache(*arguments):
        assert not any(cache() for cache in made)
        made.append(weakref.ref(cache := real(*arguments)))
        return cache

    made, real = [], workload.make_cache
    monkeypatch.setattr(workload, "make_cache", make_cache)
    assert main(["bench", *flags.split(), "--shape", "1x40", "2x60"]) == 0
    assert len(made) == 2 * len(workload.SCORE_KINDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --shape 4", "not BATCHxLENGTH"),
        ("bench --shape 0x8", "above 0"),
        ("bench --json missing/out.json", "not a folder"),
        ("bench --shape 4x1k,8x1k", "Put spaces between shapes"),
        ("bench --shape 4x1.3k", "'1.3k' is not a whole number"),
        ("bench --topk 2,04", "'2,04' is not a whole number"),
        ("bundle -o .", "is a folder"),
        ("bundle -o new/", "is a folder"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 100000x128k", "needs about"),
        ("--tp 8", "--tp divides the heads of a --model"),
        ("--model glm-5 --tp 5", "does not divide the 64 heads"),
        ("--format v4 --key-width 576", "no format 'v4' of width 576"),
        ("--table-width 1", "a sequence has 2 pages"),
        ("--format v4 --extra-format v3.2", "no format 'v3.2' of width 512"),
        ("--extra-format v4 --addressing paged", "--extra-format has a second cache"),
        ("--model deepseek-v4-flash --addressing paged", "v4-flash has a second cache"),
    ],
)
def test_calls_that_cannot_be(capsys, flags, message):
    assert main(["bench", "--shape", "1x99", *flags.split()]) == 2
    assert message in capsys.readouterr().err
