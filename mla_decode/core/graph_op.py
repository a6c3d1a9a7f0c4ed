"""How a function enters a graph of `torch.compile`: as one op, inside which it runs as usual."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

_SCHEMA = "(Tensor(a!)[] written, Tensor[] read, SymInt[] ints, float[] floats, str recipe) -> ()"
_CONSTANTS = {"None": None, "True": True, "False": False}
_SEPARATOR = "\x1f"
# Inductor will not lower an op that sees these, so they travel as bytes.
_HIDDEN_DTYPES = {"e8m0": torch.float8_e8m0fnu}
if torch.version.cuda and torch.__version__ >= "2.12":
    _HIDDEN_DTYPES["e4m3fnuz"] = torch.float8_e4m3fnuz


def _hide(tensor: torch.Tensor) -> tuple[torch.Tensor, str]:
    if tensor.requires_grad:  # only then: Inductor must see a view's base, or it copies the pool
        tensor = tensor.detach()
    for name, dtype in _HIDDEN_DTYPES.items():
        if tensor.dtype == dtype:
            return tensor.view(torch.uint8), name
    return tensor, ""


def _restore(tensor: torch.Tensor, name: str) -> torch.Tensor:
    return tensor.view(_HIDDEN_DTYPES[name]) if name else tensor


def graph_op(name: str, function: Callable[..., Any]) -> Callable[..., None]:
    """The result, called as `(written, *values)`, traces to `function(written, *values)`.

    `function` changes only the tensors in the list `written`. The values are tensors, numbers,
    strings or None. A traced NumPy number has no value yet, so it travels as a tensor.
    """

    def run(written: Any, read: Any, ints: Any, floats: Any, recipe: str) -> None:
        tensors, wholes, reals = iter([*written, *read]), iter(ints), iter(floats)
        takers: dict[str, Callable[[str], Any]] = {
            "t": lambda dtype: _restore(next(tensors), dtype),
            "n": lambda _: next(tensors).item(),
            "i": lambda _: next(wholes),
            "f": lambda _: next(reals),
            "c": _CONSTANTS.__getitem__,
            "s": str,
        }
        values = [takers[step[0]](step[1:]) for step in recipe.split(_SEPARATOR)]
        function(values[: len(written)], *values[len(written) :])

    op = torch.library.custom_op(
        f"mla_decode::{name}", run, mutates_args=["written"], schema=_SCHEMA
    )

    def trace(written: Sequence[torch.Tensor], *values: Any) -> None:
        tensors, ints, floats, steps = [], [], [], []
        for value in (*written, *values):
            if isinstance(value, torch.Tensor):
                tensor, dtype = _hide(value)
                tensors.append(tensor)
                steps.append("t" + dtype)
            elif isinstance(value, numpy.ndarray):
                tensors.append(torch.as_tensor(value))
                steps.append("n")
            elif value is None or isinstance(value, bool):
                steps.append("cNone" if value is None else "cTrue" if value else "cFalse")
            elif isinstance(value, str):
                steps.append("s" + value)
            elif isinstance(value, int):
                ints.append(value)
                steps.append("i")
            else:
                floats.append(float(value))
                steps.append("f")
        op(tensors[: len(written)], tensors[len(written) :], ints, floats, _SEPARATOR.join(steps))

    return trace
