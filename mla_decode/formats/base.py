"""The description of a cache format, from which every reader and writer works."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "e4m3": 8, "e4m3fnuz": 8, "e8m0": 8, "e2m1": 4}

# The width of a key: the widths of its latent and RoPE parts. The latent part is also the value.
GEOMETRIES = {576: (512, 64), 512: (512, 0), 320: (256, 64), 288: (256, 32), 160: (128, 32)}


class Section(NamedTuple):
    """Consecutive values of a key that share an encoding. A value is its code times its scale."""

    width: int
    offset: int  # bytes into the token's row
    encoding: str  # of 4-bit codes, the even one is in a byte's low half
    scale_encoding: str | None = None
    block: int = 0  # values that share a scale
    scale_offset: int = 0  # bytes into the token's scales
    scale_interleave: int = 1  # the scales are stored as this many runs, transposed
    clips: bool = False  # whether the writer's scale may put a block's largest beyond the top code
    scale_copies: int = 1  # each scale is stored this many times in a row, and the first is read
    tile: int = 0  # so many adjacent tokens' rows are interleaved, in runs of as many bytes


@dataclass(frozen=True, eq=False)
class CacheFormat:
    """`scale_place` says where a token's scales are.

    - None: it has none.
    - "cache": one fp32 scale serves the whole cache.
    - "tensor": in a second tensor, a row for each token.
    - "row": in the token's row.
    - "page": behind the rows of the token's page, `scale_bytes` for each token.
    """

    name: str
    kind: str  # what its cache type calls it; dtype and width tell apart the formats of one kind
    dtypes: tuple[torch.dtype, ...]  # that its data may have
    sections: tuple[Section, ...]  # in the order of the key's values
    value_width: int  # a value is the start of its key
    row_bytes: int
    scale_place: str | None = None
    scale_bytes: int = 0  # for each token, outside its row

    @functools.cached_property
    def key_width(self) -> int:
        return sum(section.width for section in self.sections)

    @property
    def token_bytes(self) -> int:
        return self.row_bytes + self.scale_bytes

    @property
    def data_width(self) -> int:
        """The last dimension of its data."""
        size = self.token_bytes if self.scale_place == "page" else self.row_bytes
        return size // self.dtypes[0].itemsize


class CacheParts(NamedTuple):
    """What any cache type comes apart into."""

    kind: str
    data: torch.Tensor
    scale: torch.Tensor | None = None
    factor: float | None = None  # a scale that was given as a number
