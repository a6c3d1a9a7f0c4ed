"""Every use of Triton beyond its language: compiling ahead, and passing raw addresses."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret
TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# Stand-ins for numbers, in which Triton finds nothing to specialize on.
ANY_INT32, ANY_INT64, ANY_FLOAT = 3, 2**32 + 1, 0.5


class _Nested(tl.constexpr):
    """The compiler looks inside a constexpr for an attribute. Here the interpreter does too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "value"), name)


class Constants(str):
    """A NamedTuple as one compile-time argument. `plain` gives it back.

    Triton 3.6 would take a tuple apart, and its hooks need JSON. Text survives both.
    """

    plain: Any

    def __new__(cls, record: Any) -> "Constants":
        self = super().__new__(cls, repr(record))
        for name, value in zip(record._fields, record, strict=True):
            if hasattr(value, "_fields"):
                setattr(self, name, _Nested(Constants(value)))
            else:
                setattr(self, name, None if value is None else tl.constexpr(value))
        self.plain = record
        return self

    def __getnewargs__(self) -> tuple[Any]:  # type: ignore[override]
        return (self.plain,)


class Pointer:
    """Stands in for a tensor while compiling, and promises only what it is told."""

    def __init__(self, dtype: torch.dtype, aligned: bool = False, under_2_gib: bool = False):
        self.dtype, self._aligned, self._under_2_gib = dtype, aligned, under_2_gib

    def data_ptr(self) -> int:
        return 0 if self._aligned else 4

    def ptr_range(self) -> int:
        return 0 if self._under_2_gib else 2**31


def _as_typed_for_triton(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def addressing_for(device: torch.device) -> Callable[[torch.Tensor], Any]:
    """How to pass a tensor. A GPU's launcher would ask the driver about all but an address."""
    raw = device.type == "cuda" and not INTERPRETED
    return torch.Tensor.data_ptr if raw else _as_typed_for_triton


class Binary:
    """A kernel as compiled for stand-ins, so that no argument causes another compilation."""

    def __init__(self, kernel: Any, stand_ins: tuple[Any, ...], **options: Any) -> None:
        self.kernel, self.stand_ins, self.options = kernel, stand_ins, options
        self.compiled: Any = None

    def submit(self) -> Any:
        return self.kernel.warmup(*self.stand_ins, grid=(1,), **self.options)

    def compile(self) -> Any:
        """In an empty context, where a caller's `AsyncCompileMode` cannot put it off."""
        return contextvars.Context().run(self.submit)

    def launcher(self, grid: tuple[int, int, int]) -> Callable[..., Any]:
        if INTERPRETED:
            return self.kernel[grid]
        if self.compiled is None:
            self.compiled = self.compile()
        return self.compiled[grid]

    @staticmethod
    def compile_together(binaries: Iterable["Binary"]) -> None:
        compile_together(binaries)


def _compile_on_threads(binaries: list[Binary]) -> list[Any]:
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        futures = [binary.submit() for binary in binaries]
    return [future.result() if hasattr(future, "result") else future for future in futures]


def compile_together(binaries: Iterable[Binary]) -> None:
    """Compile on several threads, and load onto the current device. It may be tried again."""
    waiting = [binary for binary in binaries if binary.compiled is None and not INTERPRETED]
    try:
        # AsyncCompileMode is a context variable. It cannot nest, and before Triton 3.9 it stays on
        # after a failure. So it gets a context of its own.
        compiled = contextvars.Context().run(_compile_on_threads, waiting)
    except BaseException:
        for binary in waiting:  # Triton 3.7 and 3.8 would keep the failure in the kernel's place
            binary.kernel.device_caches.clear()
        raise
    for binary, kernel in zip(waiting, compiled, strict=True):
        binary.compiled = kernel
        binary.launcher((1, 1, 1))
