"""Every use of Triton beyond its language: compiling ahead, raw launches, and its hooks."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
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


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)  # as Triton's driver has it


class Binary:
    """A kernel as compiled for stand-ins, so that no argument causes another compilation."""

    def __init__(self, kernel: Any, stand_ins: tuple[Any, ...], **options: Any) -> None:
        self.kernel, self.stand_ins, self.options = kernel, stand_ins, options
        self.ptx_passes: tuple[Callable[[str], str], ...] = ()
        self.compiled: Any = None

    def submit(self) -> Any:
        return self.kernel.warmup(*self.stand_ins, grid=(1,), **self.options)

    def compile(self) -> Any:
        """In an empty context, where a caller's `AsyncCompileMode` cannot put it off."""
        if self.ptx_passes:
            with _passing_ptx_through(*self.ptx_passes):
                return contextvars.Context().run(self.submit)
        return contextvars.Context().run(self.submit)

    def launcher(self, grid: tuple[int, int, int]) -> Callable[..., Any]:
        if INTERPRETED:
            return self.kernel[grid]
        if self.compiled is None:
            self.compiled = self.compile()
        return self.compiled[grid]

    def launch_on(self, stream: int, programs: int, *arguments: Any) -> None:
        """Unless a profiler listens, this skips Triton's wrapper, which takes some microseconds."""
        compiled, hooks = self.compiled, triton.knobs.runtime
        before, after = hooks.launch_enter_hook, hooks.launch_exit_hook
        if compiled is None or getattr(before, "calls", before) or getattr(after, "calls", after):
            self.launcher((programs, 1, 1))(*arguments, stream=stream)
        elif TRITON_VERSION == (3, 6):  # its launcher would look for scratch that we do not use
            run = compiled.run
            run.launch(
                programs, 1, 1, stream, compiled.function, run.launch_cooperative_grid,
                run.launch_pdl, None, None, compiled.packed_metadata, None, None, None, *arguments,
            )  # fmt: skip
        else:
            handles = compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, stream, *handles, None, None, None, *arguments)


_hook_lock = threading.Lock()


@contextlib.contextmanager
def _passing_ptx_through(*passes: Callable[[str], str]) -> Iterator[None]:
    """Puts passes between Triton and ptxas, behind any hook that the user has set.

    Each must leave alone the kernels that are not its own, and work in any order.
    """

    def hook(*arguments: Any) -> Any:
        theirs = None if previous is None else previous(*arguments)
        if not arguments:  # Triton after 3.6 asks for a cache key and a hash
            return theirs or ("", "")
        stages = arguments[1]
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *source: functools.reduce(
            lambda ptx, run: run(ptx), passes, make_ptx(*source)
        )
        return theirs

    with _hook_lock:
        previous = triton.knobs.runtime.add_stages_inspection_hook
        triton.knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            triton.knobs.runtime.add_stages_inspection_hook = previous


def _compile_on_threads(binaries: list[Binary]) -> list[Any]:
    with contextlib.ExitStack() as stack:
        if passes := {run: None for binary in binaries for run in binary.ptx_passes}:
            stack.enter_context(_passing_ptx_through(*passes))
        stack.enter_context(triton.AsyncCompileMode(stack.enter_context(ThreadPoolExecutor())))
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
