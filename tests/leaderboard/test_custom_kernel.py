"""`custom_kernel` on the task's own input."""

import subprocess
import sys

import numpy
import pytest
import torch

import submission
from mla_decode import custom_kernel, generate_input
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from tests.support.cases import DEVICE, TASK_FORMATS, assert_rows_close, task_answer


def _tensors(data):
    q, kv_data, qo_indptr, kv_indptr, _ = data
    return [q, kv_data["bf16"], *kv_data["fp8"], *kv_data["mxfp4"], qo_indptr, kv_indptr]


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("shape", BENCHMARK_SHAPES, ids=str)
@pytest.mark.slow
def test_benchmark_shapes(engine, kv_format, shape):
    if shape != (4, 1024) and (DEVICE.type == "cpu" or engine.backend == "torch"):
        pytest.skip("too slow without a GPU kernel")
    data = generate_input(shape[0], 1, shape[1], formats=[kv_format])
    out = custom_kernel(data, backend=engine.backend)
    assert out.dtype == torch.bfloat16
    assert_rows_close(out, task_answer(data, kv_format))


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_ragged_input_is_left_alone_and_the_output_is_fresh(engine, kv_format):
    data = generate_input(4, [1, 1, 1, 1], [90, 0, 3, 40])
    data[4]["sm_scale"] = 0.11
    before = [tensor.view(torch.uint8).clone() for tensor in _tensors(data)]
    first, second = (custom_kernel(data, kv_format=kv_format, backend=engine.backend) for _ in "ab")
    assert_rows_close(first, task_answer(data, kv_format))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()
    assert all(map(torch.equal, before, (tensor.view(torch.uint8) for tensor in _tensors(data))))


def test_numpy_numbers_serve_as_lengths():
    data = generate_input(numpy.int64(2), numpy.int32(1), numpy.array([9, 3]), heads=numpy.int8(4))
    data[4].update({key: numpy.array(value)[()] for key, value in data[4].items()})
    assert_rows_close(custom_kernel(data), task_answer(data, "fp8"))


def test_formats_are_taken_in_order():
    data = generate_input(2, [2, 1], [30, 7])
    for kv_format in ("fp8", "bf16", "mxfp4"):
        assert_rows_close(submission.custom_kernel(data), task_answer(data, kv_format))
        del data[1][kv_format]


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("as_bytes", [True, False])
def test_mxfp4_comes_in_four_forms(engine, padded, as_bytes):
    data = generate_input(2, 1, 50, formats=["mxfp4"])
    expected = task_answer(data, "mxfp4")
    codes, scales = (tensor.view(torch.uint8) for tensor in data[1]["mxfp4"])
    assert scales.shape == (256, 24)
    scales[100:], scales[:, 18:] = 255, 255  # padding may hold anything
    scales = scales if padded else scales[:100, :18].clone()
    if not as_bytes:
        codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    data[1]["mxfp4"] = codes, scales
    assert_rows_close(custom_kernel(data, backend=engine.backend), expected)


def test_a_cpu_needs_neither_triton_nor_the_task_module(pytestconfig):
    program = """
import sys
sys.modules["triton"] = sys.modules["task"] = None
from mla_decode import custom_kernel, generate_input
print(tuple(custom_kernel(generate_input(2, 1, 9, device="cpu")).shape))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath)
    assert printed.strip() == b"(2, 16, 512)"
