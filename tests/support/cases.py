"""Inputs for the numerical tests, and the comparison with float64."""

import dataclasses
import itertools
import os
import random

import pytest
import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    TokenIndices,
    quantize_fp8,
    quantize_mxfp4,
    quantize_packed,
    reference_decode,
)
from mla_decode.core.device import default_device, describe_device
from mla_decode.formats.catalog import format_named
from mla_decode.reference import relative_error

DEVICE = default_device()
GPU = describe_device(DEVICE)
INTERPRETED = not (GPU.is_gpu or os.environ.get("EMULATE"))
TASK_FORMATS = ["bf16", "fp8", "mxfp4"]
FORMATS = [*TASK_FORMATS, "fp16", "fp8_fnuz"]
PACKED_FORMATS = ["v3.2", "v3.2-no-rope", "v4", "v4.1-fp8", "v4.1-fp4"]
ROCM_FORMATS = [
    "v3.2-fnuz", "v3.2-no-rope-fnuz", "v4-fnuz", "v4.1-fp8-fnuz", "mxfp4-no-rope",
    "mxfp4-bf16-rope",
]  # fmt: skip
ADDRESSINGS = ["contiguous", "indices", "paged"]
SM_SCALE = 576**-0.5
LIMIT = 5e-3


@dataclasses.dataclass
class Case:
    q: torch.Tensor
    cache: object
    addressing: object
    options: dict

    def expected(self):
        return reference_decode(self.q, self.cache, self.addressing, **self.options)

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype).to(DEVICE)


def indptr(lengths, dtype=torch.int32):
    return ints([0, *itertools.accumulate(lengths)], dtype)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_cache(values, kv_format):
    values = values.to(DEVICE)
    if kv_format.endswith("-fnuz"):
        return quantize_packed(values, kv_format.removesuffix("-fnuz"), dtype=torch.float8_e4m3fnuz)
    if kv_format in PACKED_FORMATS + ROCM_FORMATS:
        return quantize_packed(values, kv_format)
    if kv_format == "mxfp4":
        return quantize_mxfp4(values)
    if kv_format.startswith("fp8"):
        dtype = torch.float8_e4m3fn if kv_format == "fp8" else torch.float8_e4m3fnuz
        return quantize_fp8(values, dtype=dtype)
    return DenseCache(values.to(torch.bfloat16 if kv_format == "bf16" else torch.float16))


def lay_out(sequences, kv_format, addressing, page_size=16, index_dtype=torch.int32):
    """Puts (length, width) sequences in a cache, shuffled if they can be. All else there is NaN."""
    lengths = [len(sequence) for sequence in sequences]
    width, paged = sequences[0].shape[1], addressing == "paged"
    each = page_size if paged else 1  # tokens to an entry
    counts = [-(-length // each) for length in lengths]
    entries = torch.arange(sum(counts))
    if addressing != "contiguous":
        entries = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(1))[2:]
    page_size = (
        page_size if paged or kv_format in ("v4", "v4-fnuz") else 1
    )  # where v4's scales lie depends on it
    values = torch.full((-(-(sum(counts) + 2) * each // page_size), page_size, width), torch.nan)
    table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1)
    for row, sequence, owned in zip(table, sequences, entries.split(counts), strict=True):
        positions = torch.arange(len(sequence))
        values.view(-1, width)[owned[positions // each] * each + positions % each] = sequence
        row[: len(owned)] = owned
    where = {
        "contiguous": Contiguous(indptr(lengths, index_dtype)),
        "indices": TokenIndices(indptr(lengths, index_dtype), ints(entries, index_dtype)),
        "paged": BlockTable(ints(table, index_dtype), ints(lengths, index_dtype)),
    }
    return make_cache(values, kv_format), where[addressing]


def make_case(
    lengths,
    kv_format="bf16",
    addressing="contiguous",
    *,
    q_lens=1,
    heads=16,
    q_dtype=torch.bfloat16,
    q_gain=1.0,
    causal=True,
    seed=0,
    width=None,
    edit=lambda q, sequences: None,
    **layout,
):
    """Normal values, which `edit` may change. A list of `q_lens` is passed as qo_indptr."""
    width = format_named(kv_format, width).key_width
    ragged = isinstance(q_lens, list)
    q = normal(sum(q_lens) if ragged else q_lens * len(lengths), heads, width, seed=seed) * q_gain
    sequences = normal(sum(lengths), width, seed=seed + 1).split(lengths)
    edit(q, sequences)
    options = {"sm_scale": SM_SCALE, "causal": causal}
    if ragged:
        options["qo_indptr"] = indptr(q_lens, layout.get("index_dtype", torch.int32))
    return Case(
        q.to(DEVICE, q_dtype), *lay_out(sequences, kv_format, addressing, **layout), options
    )


def assert_rows_close(out, expected, limit=LIMIT):
    """Each query token by itself, so that one wrong sequence cannot hide among right ones."""
    assert out.shape == expected.shape
    errors = (out.double() - expected).flatten(1).norm(dim=1)
    allowed = limit * expected.flatten(1).norm(dim=1)
    assert (errors <= allowed).all(), f"relative error {relative_error(out, expected):.2e} overall"


def assert_each_row_close(out, expected, more_room=0):
    """Each head of each token alone. Its roundings cannot average out, so it has twice the room.

    A sink can push a row below the numbers that its dtype holds.
    """
    assert out.shape == expected.shape
    errors, sizes = (out.double() - expected).norm(dim=2), expected.norm(dim=2)
    underflow = 2.0**-20 if out.dtype == torch.float16 else 2.0**-80
    wrong = ~(errors <= (2 * LIMIT + more_room) * sizes + underflow * (sizes > 0))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are wrong, the first at (token, head) "
        f"{wrong.nonzero()[0].tolist()} by a relative error of {(errors / sizes)[wrong][0]:.2e}"
    )


def assert_exact(result, case):
    (out, lse), (expected_out, expected_lse) = result, case.expected()
    assert (out.dtype, lse.dtype) == (case.q.dtype, torch.float32)
    assert_rows_close(out, expected_out)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-3)


def task_answer(data, kv_format):
    q, kv_data, qo_indptr, kv_indptr, config = data
    held = kv_data[kv_format]
    cache = (
        DenseCache(held)
        if kv_format == "bf16"
        else {"fp8": Fp8Cache, "mxfp4": Mxfp4Cache}[kv_format](*held)
    )
    options = {"sm_scale": config["sm_scale"], "qo_indptr": qo_indptr}
    return reference_decode(q, cache, Contiguous(kv_indptr), **options)[0]


def planting(positions):
    """An edit after which the token at `positions[b]` decides sequence b's output."""

    def edit(q, sequences):
        for query, sequence, position in zip(q, sequences, positions, strict=True):
            query[:, 512:] = 3.0
            sequence[position, 512:] = 4.0  # a score of 32, among others near 0

    return edit


def spread_block_scales(q, sequences):
    """An edit that makes neighbouring blocks of 32 differ by up to 2^12."""
    q /= 16
    for sequence in sequences:
        generator = torch.Generator().manual_seed(len(sequence))
        powers = torch.randint(-6, 7, (len(sequence), sequence.shape[1] // 32), generator=generator)
        sequence *= 2.0 ** powers.repeat_interleave(32, 1)


def scattered(tensor, draw, unit=1, dimensions=None):
    """A copy with a random offset and gaps, in multiples of `unit` elements. Gaps hold 0xFF."""
    steps = [0, 0, 16 // tensor.itemsize, 32, unit, 3 * unit, max(8 // tensor.itemsize, unit)]
    strides = list(tensor.stride())
    for axis in reversed(range(tensor.dim() - 1 if dimensions is None else dimensions)):
        least = max(strides[axis + 1] * tensor.shape[axis + 1], 1)
        strides[axis] = -(-least // unit) * unit + draw.choice(steps)
    size = (tensor.shape[0] * strides[0] + 64) * tensor.itemsize
    memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, draw.choice(steps)).copy_(tensor)


def scatter_operands(seed):
    """A seeded case, and the same with its tensors laid out as oddly as `decode` accepts."""
    draw, kv_format = random.Random(seed), [*TASK_FORMATS, "v3.2", "v4", "v4.1-fp4"][seed % 6]
    case = make_case(
        [100, 0, 17],
        kv_format,
        "paged",
        q_lens=[1, 1, 2],
        heads=8,
        page_size=7 if seed % 4 == 3 else 16,
    )
    unit = 1 if kv_format in ("bf16", "fp8") else 4
    moves = {
        "data": lambda data: scattered(data, draw, unit, 1 if kv_format == "v4" else None),
        "scales": lambda scales: scattered(scales, draw),
        "scale": lambda scale: scattered(scale, draw),
    }
    fields = {name: moves[name](value) for name, value in vars(case.cache).items() if name in moves}
    q, out, latent = (
        case.q,
        torch.zeros_like(case.q[..., :512]),
        format_named(kv_format).sections[0].width,
    )
    if draw.random() < 0.7:  # so that an odd cache also meets a regular q
        q = scattered(q, draw)
        if draw.random() < 0.5:
            q = scattered(q[..., :latent], draw), scattered(q[..., latent:], draw)
    options = {"qo_indptr": scattered(case.options["qo_indptr"], draw)}
    options["out"] = scattered(out, draw) if draw.random() < 0.4 else out
    pages = BlockTable(*(scattered(tensor, draw) for tensor in vars(case.addressing).values()))
    return case, Case(q, dataclasses.replace(case.cache, **fields), pages, case.options | options)


def slow_except(quick, values):
    """Parameters of which tests/run takes only one. CI takes them all."""
    return [pytest.param(each, marks=[pytest.mark.slow] * (each != quick)) for each in values]
