"""What can be known of a tensor without reading it. All argument checks work on that alone."""

from typing import NamedTuple

import torch

INDEX_DTYPES = (torch.int32, torch.int64)
MOST_ITEMS = 2**30  # slots, indices or query rows: kernels count them in 32 bits


class TensorMeta(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # bytes past a multiple of 16


def require_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def meta_of(name: str, value: object) -> TensorMeta:
    """A tensor that is being traced has no address, and counts as aligned."""
    tensor = require_tensor(name, value)
    misalignment = 0 if torch.compiler.is_compiling() else tensor.data_ptr() % 16
    fields = name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment
    return tuple.__new__(TensorMeta, fields)  # a third of the time of calling the class


def require_meta(meta: TensorMeta, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    """Check the dtype, the device, and that the last dimension lies side by side."""
    name, shape, strides, dtype, found, _ = meta
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {dtype}")
    if found != device:
        raise ValueError(f"{name} is on {found}, but must be on {device} with the rest")
    if shape and strides[-1] != 1 and shape[-1] > 1 and 0 not in shape:
        raise ValueError(f"{name} must have stride 1 in its last dimension, not strides {strides}")


def rows_overlap(counts: tuple[int, int], strides: tuple[int, int], width: int) -> bool:
    """Whether any two in a grid of rows, each `width` long, share memory."""
    (near, near_count), (far, far_count) = sorted(zip(strides, counts, strict=True))
    if 0 in counts:
        return False
    if (near_count > 1 and near < width) or (far_count > 1 and far < width):
        return True
    if 1 in counts:
        return False
    # Runs of rows may interleave. Compare the first run with the start of each that it reaches.
    run = near * (near_count - 1) + width
    starts = range(far, min(far * far_count, run), far)
    return any(not width <= start % near <= near - width for start in starts)


def require_values(meta: TensorMeta) -> None:
    if meta.device.type == "meta":
        raise ValueError(f"{meta.name} is on the meta device, and so holds no values")


def shape_error(meta: TensorMeta, wanted: object) -> ValueError:
    return ValueError(f"{meta.name} must have shape {wanted}, not {tuple(meta.shape)}")
