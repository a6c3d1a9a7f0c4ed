"""Check indices on the host, while a user's module runs on an input of our making.

A module that edits one position may index beyond such an input, which is shorter than the context.
On a CPU that raises, and we fall back. On a GPU it is a device-side assert, after which the process
cannot use the device again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_A_DIMENSION = {  # their arguments start with (tensor, dimension, index)
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce", "index_select"),
}
_COUNT_FROM_THE_END = {"index", "index_fill", "index_put", "put", "take", "take_along_dim"}


def _indices(name: str, arguments: Any) -> Iterator[tuple[torch.Tensor, int]]:
    """An operator's tensors of indices, each with the size of what it indexes."""
    if name in _ALONG_A_DIMENSION:
        tensor, dimension, index = arguments[:3]
        yield index, tensor.shape[dimension] if tensor.dim() else 1
    elif name in ("index", "index_put"):
        dimension = 0
        for index in arguments[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, arguments[0].shape[dimension]
            dimension += index.dim() if is_mask else 1
    elif name == "embedding":
        yield arguments[1], len(arguments[0])
    elif name == "take_along_dim" and len(arguments) > 2:
        yield arguments[1], arguments[0].shape[arguments[2]]
    elif name in ("put", "take", "take_along_dim"):
        yield arguments[1], arguments[0].numel()


class CheckedIndices(TorchDispatchMode):
    """Raises IndexError before an operator would go out of bounds. A check waits for the GPU."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if operator.namespace == "aten":
            name = operator.overloadpacket.__name__.removesuffix("_")
            for index, size in _indices(name, arguments):
                least = -size if name in _COUNT_FROM_THE_END else 0
                if ((index < least) | (index >= size)).any():
                    raise IndexError(f"an index of {name} is out of bounds for a size of {size}")
        return operator(*arguments, **(keywords or {}))
