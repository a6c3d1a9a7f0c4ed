"""The keys of a sparse model's indexer, which are scored but never attended to."""

from dataclasses import dataclass

import torch

from .base import CacheFormat, Section

INDEX_WIDTH = 128


@dataclass(frozen=True, eq=False)
class IndexCache:
    """The indexer's keys, of 128 values each, in one of three forms.

    - The engines' fp8 pages: `data` is (pages, page_size, 132) bytes. A page holds its keys' e4m3
      codes and then their fp32 scales, so it must not be sliced.
    - fp8 rows, as gathered for prefill: `data` is (slots, 128) e4m3 and `scales` is (slots,) fp32.
    - Plain keys: `data` is (slots, 128) or (pages, page_size, 128), in bf16 or fp16.

    Paged data may have a head of size 1 before its width. uint8 is read as the device's own fp8:
    e4m3fnuz on MI300, e4m3fn elsewhere.
    """

    data: torch.Tensor
    scales: torch.Tensor | None = None


def _fp8_formats(dtype: torch.dtype, encoding: str) -> tuple[CacheFormat, ...]:
    codes = (Section(INDEX_WIDTH, 0, encoding, "fp32", block=INDEX_WIDTH),)
    return tuple(
        CacheFormat(name, kind, (dtype, torch.uint8), codes, 0, INDEX_WIDTH, place, 4)
        for name, kind, place in (
            ("fp8 index pages", "index", "page"),
            ("fp8 index rows", "index with scales", "tensor"),
        )
    )


def _plain_index_format(dtype: torch.dtype, encoding: str) -> CacheFormat:
    values = (Section(INDEX_WIDTH, 0, encoding),)
    return CacheFormat(f"{encoding} index keys", "index", (dtype,), values, 0, 2 * INDEX_WIDTH)


INDEX_FORMATS = (
    *_fp8_formats(torch.float8_e4m3fn, "e4m3"),
    *_fp8_formats(torch.float8_e4m3fnuz, "e4m3fnuz"),
    _plain_index_format(torch.bfloat16, "bf16"),
    _plain_index_format(torch.float16, "fp16"),
)
