"""The keys of a sparse model's indexer, which are scored but never attended to."""

from dataclasses import dataclass

import torch

from .base import CacheFormat, Section

INDEX_WIDTH = 128
TILE = 16  # keys in a tile of a "tiled" page


@dataclass(frozen=True, eq=False)
class IndexCache:
    """The indexer's keys, of 128 values each, in one of three forms.

    - The engines' fp8 pages: `data` is (pages, page_size, 132) bytes. A page holds its keys' e4m3
      codes and then their scales, so it must not be sliced.
    - fp8 rows, as gathered for prefill: `data` is (slots, 128) e4m3. `scales` is (slots,) fp32, or
      int32 that each hold four copies of an E8M0.
    - Plain keys: `data` is (slots, 128) or (pages, page_size, 128), in bf16 or fp16.

    Paged data may have a head of size 1 before its width. uint8 is read as the device's own fp8:
    e4m3fnuz on MI300, e4m3fn elsewhere. View it as the other to say otherwise.

    Nothing in the shape of fp8 pages tells their `layout`:

    - "rows": each key's codes are together, and its scale is fp32. This is assumed if none is
      given, with a warning on GPUs where the engines also hold another.
    - "tiled", on ROCm: the same, but the codes of 16 keys are interleaved, 16 bytes at a time.
      Code d of key t is at byte `2048 * (t // 16) + 256 * (d // 16) + 16 * (t % 16) + d % 16`.
    - "rows-e8m0", in vLLM on sm_100: a scale is four copies of an E8M0.
    """

    data: torch.Tensor
    scales: torch.Tensor | None = None
    layout: str | None = None


# The kind of format that each of the pages' layouts, and each dtype of separate scales, stands for.
KINDS_OF_PAGES = {"rows": "index", "tiled": "tiled index", "rows-e8m0": "e8m0 index"}
KINDS_OF_ROWS = {torch.float32: "index with scales", torch.int32: "index with e8m0 scales"}


def _fp8_formats(dtype: torch.dtype, encoding: str) -> tuple[CacheFormat, ...]:
    usual = Section(INDEX_WIDTH, 0, encoding, "fp32", block=INDEX_WIDTH)
    e8m0 = usual._replace(scale_encoding="e8m0", scale_copies=4)
    return tuple(
        CacheFormat(name, kind, (dtype, torch.uint8), (codes,), 0, INDEX_WIDTH, place, 4)
        for name, kind, codes, place in (
            ("fp8 index pages", KINDS_OF_PAGES["rows"], usual, "page"),
            ("tiled fp8 index pages", KINDS_OF_PAGES["tiled"], usual._replace(tile=TILE), "page"),
            ("fp8 index pages with E8M0", KINDS_OF_PAGES["rows-e8m0"], e8m0, "page"),
            ("fp8 index rows", KINDS_OF_ROWS[torch.float32], usual, "tensor"),
            ("fp8 index rows with E8M0", KINDS_OF_ROWS[torch.int32], e8m0, "tensor"),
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
