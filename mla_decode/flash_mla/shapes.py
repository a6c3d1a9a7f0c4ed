"""Checks of shapes that decode and prefill share. Their errors use FlashMLA's names."""

import numpy
import torch

from ..core.tensor_meta import meta_of, require_tensor, shape_error
from ..formats.base import GEOMETRIES


def require_axes(name: str, value: object, axes: str) -> torch.Tensor:
    """`axes` names the dimensions, with commas between them."""
    tensor, count = require_tensor(name, value), axes.count(",") + 1
    if tensor.dim() != count:
        raise ValueError(
            f"{name} must have {count} dimensions, ({axes}), not {tuple(tensor.shape)}"
        )
    return tensor


def widths_of(q: torch.Tensor, name: str, given_value_width: int) -> tuple[int, int]:
    """Of a key and of a value. They are constants, even where q's shape is traced."""
    if isinstance(given_value_width, numpy.ndarray):  # as which NumPy's numbers are traced
        given_value_width = int(given_value_width)
    for key_width, (value_width, _) in GEOMETRIES.items():
        if q.shape[-1] == key_width:
            if given_value_width != value_width:
                raise ValueError(
                    f"{name} must be {value_width} for q of width {key_width}, "
                    f"not {given_value_width}"
                )
            return key_width, value_width
    raise shape_error(meta_of("q", q), f"(..., heads, one of {tuple(GEOMETRIES)})")


def check_sink(attn_sink: torch.Tensor | None, heads: int) -> None:
    if attn_sink is not None and require_tensor("attn_sink", attn_sink).shape != (heads,):
        raise shape_error(meta_of("attn_sink", attn_sink), (heads,))
