"""Inputs for the numerical tests, and the comparison with float64."""

import dataclasses
import itertools

import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    TokenIndices,
    quantize_fp8,
    quantize_mxfp4,
    reference_decode,
)
from mla_decode.hardware import default_device, hardware_of
from mla_decode.reference import relative_error

DEVICE = default_device()
HARDWARE = hardware_of(DEVICE)
ON_HOPPER = HARDWARE.arch == "sm_90"
TASK_FORMATS = ["bf16", "fp8", "mxfp4"]
FORMATS = [*TASK_FORMATS, "fp16", "fp8_fnuz"]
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
    if kv_format == "mxfp4":
        return quantize_mxfp4(values)
    if kv_format.startswith("fp8"):
        dtype = torch.float8_e4m3fn if kv_format == "fp8" else torch.float8_e4m3fnuz
        return quantize_fp8(values, dtype=dtype)
    return DenseCache(values.to(torch.bfloat16 if kv_format == "bf16" else torch.float16))


def lay_out(sequences, kv_format, addressing, page_size=16, index_dtype=torch.int32):
    """Puts (length, 576) sequences in a cache, shuffled if they can be. All else there is NaN."""
    lengths = [len(sequence) for sequence in sequences]
    page_size = page_size if addressing == "paged" else 1
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.arange(sum(counts))
    if addressing != "contiguous":
        pages = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(1))[2:]
    values = torch.full((sum(counts) + 2, page_size, 576), torch.nan)
    table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1)
    for row, sequence, owned in zip(table, sequences, pages.split(counts), strict=True):
        positions = torch.arange(len(sequence))
        values[owned[positions // page_size], positions % page_size] = sequence
        row[: len(owned)] = owned
    where = {
        "contiguous": Contiguous(indptr(lengths, index_dtype)),
        "indices": TokenIndices(indptr(lengths, index_dtype), ints(pages, index_dtype)),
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
    edit=lambda q, sequences: None,
    **layout,
):
    """Normal values, which `edit` may change. A list of `q_lens` is passed as qo_indptr."""
    ragged = isinstance(q_lens, list)
    q = normal(sum(q_lens) if ragged else q_lens * len(lengths), heads, 576, seed=seed) * q_gain
    sequences = normal(sum(lengths), 576, seed=seed + 1).split(lengths)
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


def assert_exact(result, case):
    (out, lse), (expected_out, expected_lse) = result, case.expected()
    assert (out.dtype, lse.dtype) == (case.q.dtype, torch.float32)
    assert_rows_close(out, expected_out)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-3)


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
        powers = torch.randint(-6, 7, (len(sequence), 18), generator=generator)
        sequence *= 2.0 ** powers.repeat_interleave(32, 1)
