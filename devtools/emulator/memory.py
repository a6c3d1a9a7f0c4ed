"""Address spaces, which check every access."""

import ctypes

import numpy as np

from .wave import Fault


class Memory:
    """Bytes, of which only the (start, stop) `extents` may be touched. data[0] is at `origin`."""

    def __init__(self, name, data, extents, origin=0):
        self._name, self._data, self._origin, self._windows = name, data, origin, {}
        merged = [[0, 0]]
        for start, stop in sorted(extents):
            if start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._starts, self._stops = np.array(merged).T.copy()

    def _locate(self, addresses, size):
        """An array whose items are the `size` bytes at each address, and indices into it."""
        extents = self._starts.searchsorted(addresses, "right") - 1
        outside = (addresses > self._stops[extents] - size) | (extents < 0)
        if outside.any():
            raise Fault(f"{size} bytes at {addresses[outside][0]:#x} are outside {self._name}")
        if size not in self._windows:
            count = max(len(self._data) - size + 1, 0)
            self._windows[size] = np.ndarray(count, f"V{size}", self._data, strides=1)
        return self._windows[size], addresses - self._origin

    def read(self, addresses, size):
        """(addresses, size) bytes."""
        window, indices = self._locate(addresses, size)
        return window[indices].view(np.uint8).reshape(-1, size)

    def write(self, addresses, data):
        window, indices = self._locate(addresses, data.shape[1])
        window[indices] = np.ascontiguousarray(data).view(window.dtype)[:, 0]


def poisoned(name, size):
    """LDS or scratch. Bytes of ff are NaN in every float format of gfx950."""
    return Memory(name, np.full(size, 0xFF, np.uint8), [(0, size)])


def _extent(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = sum((size - 1) * stride for size, stride in steps) + 1
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


def of_tensors(tensors):
    """Global memory: each CPU tensor, from its first element to its last, at its own address."""
    extents = [_extent(tensor) for tensor in tensors if tensor.numel()]
    low, high = min(extents)[0], max(stop for _, stop in extents)
    data = np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)
    return Memory("every tensor", data, extents, low)
