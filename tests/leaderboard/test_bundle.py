"""The leaderboard's single file: its rules, and its numbers."""

import ast
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mla_decode import TuningTable, generate_input, quantize_fp8
from mla_decode.core.device import Device
from mla_decode.kernels.interface import Config
from mla_decode.leaderboard.bundle import bundle
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from mla_decode.leaderboard.linker import link
from mla_decode.problem.call import Shape
from mla_decode.runtime.registry import KERNELS
from mla_decode.runtime.tuning import Entry
from mla_decode.tools.cli import main
from tests.support.cases import TASK_FORMATS, assert_rows_close, task_answer

ROOT = Path(__file__).parents[2]


def _full_table(name="AMD Instinct MI355X"):
    """What `tune` can leave for all three formats: an entry for each kernel at each shape."""
    device, entries = Device(name, "gfx950", 256), []
    for kv_format in TASK_FORMATS:
        configs = [Config("aiter", None, 8)] * (kv_format == "fp8")
        configs += [
            Config(k.name, t, 256)
            for k in KERNELS
            for t in [t for t in k.tilings(kv_format, device) if t.block_m == 16][-1:]
        ]
        shapes = [Shape(kv_format, 16, 1, *shape) for shape in BENCHMARK_SHAPES]
        for shape in shapes:  # the Triton kernels win by turns, behind aiter
            turn = [0, 1 + shape.batch % 3, 2.5][-len(configs) :]
            entries += [Entry(shape, c, 123.45 + t) for c, t in zip(configs, turn, strict=True)]
    return TuningTable(device, entries)


def _run(folder, options, inputs, *generation):
    assert main(["bundle", "-o", str(folder / "submission.py"), *options]) == 0
    torch.save(inputs, folder / "inputs.pt")
    command = [sys.executable, "-m", "tests.support.run_bundle", folder, *generation]
    subprocess.run(command, cwd=ROOT, check=True)
    return torch.load(folder / "outputs.pt")


SETTINGS = {
    "plain": (None, None, None),
    "aiter": ("fp8", "aiter", _full_table()),
    "bf16": ("bf16", None, None),
    "tuned": (None, None, _full_table()),
}


@pytest.fixture(scope="module", params=SETTINGS)
def text(request):
    return bundle(*SETTINGS[request.param])


def _link(folder, **modules):
    for name, source in modules.items():
        path = folder / "package" / f"{name.replace('_', '/', 1)}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return link(folder / "package" / "top" / "root.py", "entry", {}, ())


def test_linking_follows_packages_and_leaves_what_is_not_reached(tmp_path):
    root = "from ..lower import twice\n\n\ndef entry():\n    return twice(4)\n"
    lower = "def twice(x):\n    return 2 * x  # a reason\n\n\ndef unused():\n    return 0\n"
    text = _link(tmp_path, top_root=root, lower___init__=lower)
    (tmp_path / "linked.py").write_text(text)
    assert runpy.run_path(str(tmp_path / "linked.py"))["entry"]() == 8
    assert "# a reason" in text and "unused" not in text


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("def product():\n    return 1\n\n\nhelper = product\n", r"\['product'\] mean different"),
        ("def helper():\n    return missing\n", r"nothing defines \['missing'\]"),
    ],
)
def test_linking_refuses_clashing_and_undefined_names(tmp_path, other, message):
    root = "from itertools import product\nfrom .other import helper\n\nentry = product, helper\n"
    with pytest.raises(ValueError, match=message):
        _link(tmp_path, top_root=root, top_other=other)


def test_the_table_is_not_overwritten(tmp_path, capsys):
    (table := tmp_path / "t.json").write_text(before := _full_table()._text)
    (tmp_path / "link.py").symlink_to(table)
    assert main(["bundle", "--table", str(table), "-o", str(tmp_path / "link.py")]) == 2
    assert table.read_text() == before and "is the table" in capsys.readouterr().err


def test_the_leaderboards_rules(text):
    assert text.startswith("#!POPCORN leaderboard amd-mixed-mla\n#!POPCORN gpu MI355X\n")
    assert "stream" not in text.lower()
    nodes = list(ast.walk(ast.parse(text)))
    assert not {"exec", "eval"} & {node.id for node in nodes if isinstance(node, ast.Name)}
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    outside = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert outside - {"aiter", "numpy"} == {"torch", "triton"}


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


def test_the_default_runs_on_any_device(tmp_path):
    inputs = [generate_input(3, [1, 2, 1], [130, 2, 0], formats=[name]) for name in TASK_FORMATS]
    for data, out, kv_format in zip(
        inputs, _run(tmp_path, [], inputs)[0], TASK_FORMATS, strict=True
    ):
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
    table = json.loads((ROOT / "tests/runtime/tables/version_1.json").read_text())
    table["entries"][0]["workers"] = 2
    (tmp_path / "t.json").write_text(json.dumps(table))
    outputs, calls = _run(tmp_path, ["--table", str(tmp_path / "t.json")], inputs, generation)
    assert calls == ["plan", "stage1", "reduce"]  # the second is ragged; the table has the third
    for data, out, limit in zip(inputs, outputs, (5e-2, 5e-3, 5e-3), strict=True):
        assert_rows_close(out, task_answer(data, "fp8"), limit)
