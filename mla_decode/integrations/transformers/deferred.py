"""Recognize, as an indexer runs, that it computes what `indexer.scores` does.

An indexer has no step that we could replace. It scores its cached keys inline:

    products = q @ keys.transpose(-1, -2).float().unsqueeze(1)
    scores = weights.unsqueeze(-2) @ relu(products * scale)

So its cache hands it a `Deferred` tensor, which notes these operations without running them, until
the last one can be done in one call. Any other operation gets the real values, and so is never
silently changed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    Tensor.size,
    Tensor.dim,
)
_MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__
_MULTIPLICATIONS = torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__
_RELUS = torch.relu, Tensor.relu, torch.nn.functional.relu
_KEY_AXES = "batch", "key", "width"
_AXES_TO_MULTIPLY = "batch", "new", "width", "key"


@dataclass
class Trace:
    """What one call of an indexer does with its (batch, keys, width) keys."""

    keys: Callable[[], Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # From (batch, count, heads, width) q and (batch, count, heads) weights to (batch, count, keys)
    # scores. Without it, the indexer's own operations are run.
    score: Callable[[Tensor, Tensor], Tensor] | None
    was_scored: bool = False
    was_read: bool = False  # by any other operation

    def deferred_keys(self) -> "Deferred":
        return Deferred(self, _Keys(_KEY_AXES), self.dtype, self.keys)


class _Keys(NamedTuple):
    axes: tuple[str, ...]

    def shape(self, trace: Trace) -> tuple[int, ...]:
        sizes = dict(zip(_KEY_AXES, trace.shape, strict=True), new=1)
        return tuple(sizes[axis] for axis in self.axes)

    def after(self, function: Any, others: list[Any]) -> "_Keys | None":
        axes, rank = list(self.axes), len(self.axes)
        if not all(type(other) is int and -rank <= other < rank for other in others):
            return None
        if function in (torch.transpose, Tensor.transpose):
            first, second = others
            axes[first], axes[second] = axes[second], axes[first]
        elif function in (torch.unsqueeze, Tensor.unsqueeze):
            axes.insert(others[0] % (rank + 1), "new")
        else:
            return None
        return _Keys(tuple(axes))


class _Products(NamedTuple):
    """`factor * q . key` for each head, or its ReLU."""

    q: Tensor
    factor: float = 1.0
    is_rectified: bool = False

    def shape(self, trace: Trace) -> tuple[int, ...]:
        return (*self.q.shape[:3], trace.shape[1])

    def after(self, function: Any, others: list[Any]) -> "_Products | None":
        if function in _RELUS:
            return self._replace(is_rectified=True)
        if function in _MULTIPLICATIONS and type(others[0]) in (int, float) and others[0] > 0:
            return self._replace(factor=self.factor * others[0])  # which commutes with ReLU
        return None


class Deferred(Tensor):
    """The keys, or their products with q. It has a shape and a dtype, but no memory."""

    origin: Trace
    term: _Keys | _Products
    compute: Callable[[], Tensor]  # by the indexer's own operations
    value: Tensor | None  # once it has been read. It may since have been changed in place.

    def __new__(
        cls, trace: Trace, term: _Keys | _Products, dtype: torch.dtype, compute: Any
    ) -> "Deferred":
        self = Tensor._make_wrapper_subclass(
            cls, term.shape(trace), dtype=dtype, device=trace.device
        )
        self.origin, self.term, self.compute, self.value = trace, term, compute, None
        return self

    @classmethod
    @torch.compiler.disable  # the indexer alone may have been compiled
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _METADATA and arguments[0].value is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        deferred = [each for each in arguments if isinstance(each, cls)]
        if (
            len(deferred) == 1
            and deferred[0].value is None
            and keywords in ({}, {"inplace": False})
        ):
            result = deferred[0]._follow(function, arguments)
            if result is not None:
                return result
        arguments, keywords = tree_map_only(cls, cls._read, (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"mla_decode cannot give an indexer's cached keys to {function}")

    def _read(self) -> Tensor:
        self.origin.was_read = True
        if self.value is None:
            self.value = self.compute()
        return self.value

    def _follow(self, function: Any, arguments: Any) -> Tensor | None:
        """The operation's result, or None if it is no part of the scores."""
        trace, term, (first, *others) = self.origin, self.term, arguments

        def compute() -> Tensor:
            return function(*(self.compute() if each is self else each for each in arguments))

        if first is self:
            if function is Tensor.float:
                return Deferred(trace, term, torch.float32, compute)
            following = term.after(function, others)
            return None if following is None else Deferred(trace, following, self.dtype, compute)
        if function not in _MATMULS or first.dim() != 4:
            return None
        if isinstance(term, _Keys):
            fits = term.axes == _AXES_TO_MULTIPLY and first.shape[::3] == self.shape[::2]
            return Deferred(trace, _Products(first), self.dtype, compute) if fits else None
        batch, count, heads, _ = term.q.shape
        if not term.is_rectified or first.shape != (batch, count, 1, heads):
            return None
        trace.was_scored = True
        if trace.score is None:
            return compute()
        return trace.score(term.q, first[:, :, 0].float() * term.factor)[:, :, None].to(self.dtype)
