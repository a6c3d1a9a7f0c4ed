"""The check that `out` shares no memory with an input. Addresses change from call to call."""

from types import SimpleNamespace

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
        if near and numpy.shares_memory(_stand_in(operands.out), _stand_in(operands[at])):
            raise ValueError(f"out must not share memory with {operand_names(addressing)[at]}")
