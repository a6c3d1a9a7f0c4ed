"""What can be known of a tensor without reading it. All argument checks work on that alone."""

from typing import NamedTuple

import torch

INDEX_DTYPES = (torch.int32, torch.int64)
MOST_ITEMS = 2**30  # slots, indices or query rows: kernels count them in 32 bits


class Form(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool  # whether it starts on a multiple of 16 bytes


def require_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def form_of(name: str, value: object) -> Form:
    """Runs several times in every call, so it goes round the slower `Form(...)`."""
    tensor = value if isinstance(value, torch.Tensor) else require_tensor(name, value)
    aligned = tensor.data_ptr() % 16 == 0
    fields = name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned
    return tuple.__new__(Form, fields)


def require_form(form: Form, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    """Check the dtype, the device, and that the last dimension lies side by side."""
    if form.dtype not in dtypes:
        raise TypeError(f"{form.name} must be {' or '.join(map(str, dtypes))}, not {form.dtype}")
    if form.device != device:
        raise ValueError(f"{form.name} is on {form.device}, but must be on {device} with the rest")
    if form.shape and form.shape[-1] > 1 and form.strides[-1] != 1 and 0 not in form.shape:
        raise ValueError(
            f"{form.name} must have stride 1 in its last dimension, but has strides {form.strides}"
        )


def require_shape(form: Form, fits: bool, wanted: str) -> None:
    if not fits:
        raise ValueError(f"{form.name} must have shape {wanted}, not {tuple(form.shape)}")
