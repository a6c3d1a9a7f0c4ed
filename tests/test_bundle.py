"""The leaderboard's single file: its rules, and its numbers."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import TASK_FORMATS, assert_rows_close

from mla_decode import TuningTable, generate_input, quantize_fp8
from mla_decode.config import LaunchConfig, offered_tilings
from mla_decode.hardware import Hardware
from mla_decode.inputs import BENCHMARK_SHAPES
from mla_decode.problem import Shape
from mla_decode.table import Entry
from mla_decode.tools.bundle import bundle
from mla_decode.tools.cli import main
from mla_decode.tools.workload import task_answer

HERE = Path(__file__).parent


def _full_table(name="AMD Instinct MI355X"):
    choices = [8, LaunchConfig(offered_tilings("fp8", "gfx950")[0], 256)]
    entries = [
        Entry(Shape("fp8", 16, 1, *shape), choice, 123.45)
        for shape in BENCHMARK_SHAPES
        for choice in choices
    ]
    return TuningTable(Hardware(name, "gfx950", 256), entries)


def _run(folder, options, inputs, *generation):
    assert main(["bundle", "-o", str(folder / "submission.py"), *options]) == 0
    torch.save(inputs, folder / "inputs.pt")
    subprocess.run([sys.executable, HERE / "run_bundle.py", *generation], cwd=folder, check=True)
    return torch.load(folder / "outputs.pt")


@pytest.fixture(params=[(None, None, None), ("fp8", "aiter", _full_table())], ids=["plain", "set"])
def text(request):
    return bundle(*request.param)


def test_the_leaderboards_rules(text):
    assert text.startswith("#!POPCORN leaderboard amd-mixed-mla\n#!POPCORN gpu MI355X\n")
    assert len(text.encode()) < 100_000 and "stream" not in text.lower()
    nodes = list(ast.walk(ast.parse(text)))
    assert not {"exec", "eval"} & {node.id for node in nodes if isinstance(node, ast.Name)}
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    outside = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert outside == {"torch", "triton", "aiter"}


def test_kernelguard_rates_it_valid(text):
    pytest.importorskip("kernelguard")
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    verdict = json.loads(subprocess.check_output(command, input=text.encode()))
    assert (verdict["classification"], verdict["should_filter"]) == ("valid", False)


def test_a_tables_text_stays_text():
    name = '"""\'\nimport os  # \\'
    constants = ast.walk(ast.parse(bundle(None, None, _full_table(name))))
    assert name in [node.value for node in constants if isinstance(node, ast.Constant)]
    with pytest.raises(ValueError, match="leaderboard rejects"):
        bundle(None, None, _full_table("UpStream"))


def test_numbers_on_triton(tmp_path):
    inputs = [generate_input(3, [1, 2, 1], [130, 2, 0], formats=[name]) for name in TASK_FORMATS]
    inputs += [(q * 12, *rest) for q, *rest in inputs]
    outputs, _ = _run(tmp_path, ["--backend", "triton"], inputs)
    for data, out, kv_format in zip(inputs, outputs, TASK_FORMATS * 2, strict=True):
        assert_rows_close(out, task_answer(data, kv_format))


def test_the_format_can_be_fixed(tmp_path):
    data = generate_input(2, 1, 30)
    (out,), _ = _run(tmp_path, ["--format", "mxfp4"], [data])
    assert_rows_close(out, task_answer(data, "mxfp4"))


@pytest.mark.parametrize("generation", ["pinned", "newest"])
def test_numbers_on_the_aiter_model_with_a_table(tmp_path, generation):
    inputs = [generate_input(4, 1, kv_len) for kv_len in (3000, [9, 0, 70, 2], 1024)]
    for _, kv_data, *_ in inputs:
        cache = quantize_fp8(kv_data["bf16"], dtype=torch.float8_e4m3fn)
        kv_data["fp8"] = cache.data, cache.scale
    table = json.loads((HERE / "table_version_1.json").read_text())
    table["entries"][0]["workers"] = 2
    (tmp_path / "t.json").write_text(json.dumps(table))
    outputs, calls = _run(tmp_path, ["--table", str(tmp_path / "t.json")], inputs, generation)
    assert calls == ["plan", "stage1", "reduce"]  # the second is ragged; the table has the third
    for data, out, limit in zip(inputs, outputs, (5e-2, 5e-3, 5e-3), strict=True):
        assert_rows_close(out, task_answer(data, "fp8"), limit)
