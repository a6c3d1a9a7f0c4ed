"""Checks that what is written shares no memory with an input. They run on every call."""

from types import SimpleNamespace
from typing import Any

import numpy
import torch

from .call import Operands
from .describe import operand_names


def _stand_in(tensor: torch.Tensor) -> numpy.ndarray:
    """An array with the tensor's address and strides. It must never be read."""
    size = tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exact, so views that interleave in one pool share none."""
    return numpy.shares_memory(_stand_in(first), _stand_in(second))


def may_share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Quick: whether their storages meet."""
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    return -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes()


def apart_from(written: list[torch.Tensor], inputs: list[Any]) -> list[Any]:
    """The inputs, with a copy of each that a write could change before it has been read."""
    for target in written:
        inputs = [
            tensor.detach().clone(memory_format=torch.contiguous_format)
            if tensor is not None and may_share_memory(target, tensor)
            else tensor
            for tensor in inputs
        ]
    return inputs


def measure_reaches(operands: Operands) -> list[tuple[int, int]]:
    """Each tensor's place in `operands`, and the bytes from its first to past its last."""
    return [
        (
            at,
            t.element_size()
            * (1 + sum(s * (n - 1) for s, n in zip(t.stride(), t.shape, strict=True))),
        )
        for at, t in enumerate(operands)
        if t is not None and t.numel()
    ]


def refuse_overlap(operands: Operands, reaches: list[tuple[int, int]], addressing: str) -> None:
    """`out` is the last of the operands, and so of `reaches`."""
    start = operands.out.data_ptr()
    stop = start + reaches[-1][1]
    for at, reach in reaches[:-1]:
        near = start - reach < operands[at].data_ptr() < stop
        if near and share_memory(operands.out, operands[at]):
            raise ValueError(f"out must not share memory with {operand_names(addressing)[at]}")
