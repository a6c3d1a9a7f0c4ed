"""Loading Hopper's kernels and launching them, through CUDA's driver."""

import ctypes
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from ...problem.call import Factors, Operands
from ...problem.describe import Problem
from ..interface import Config
from .compiler import Source, cached_cubin, checked
from .plan import LaunchPlan

_COMBINE_THREADS = 256
_ATTRIBUTE = driver.CUlaunchAttributeID


class Loaded(NamedTuple):
    """Handles that serve in every context of a device, green ones too."""

    decode: Any
    combine: Any
    shared_bytes: int


def _make_current(device_index: int) -> None:
    """A thread that has only allocated from torch's pool has no context yet."""
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device_index))))


class CudaBinary:
    """One variant of a kernel, with the combine that goes with it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._cubin: bytes | None = None
        self._loaded: dict[int, Loaded] = {}

    def compile(self) -> bytes:
        if self._cubin is None:
            self._cubin = cached_cubin(self.source)
        return self._cubin

    def load(self, device_index: int) -> Loaded:
        if device_index not in self._loaded:
            _make_current(device_index)
            library = checked(driver.cuLibraryLoadData(self.compile(), [], [], 0, [], [], 0))
            decode, combine = (
                checked(driver.cuLibraryGetKernel(library, f"{name}_kernel".encode()))
                for name in (self.source.kernel, "combine")
            )
            # A graph's capture forbids copying a value from the device, but not asking a size.
            _, shared_bytes = checked(driver.cuLibraryGetGlobal(library, b"size_of_shared"))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuKernelSetAttribute(limit, shared_bytes, decode, device_index))
            functions = (driver.CUfunction(int(kernel)) for kernel in (decode, combine))
            self._loaded[device_index] = Loaded(*functions, shared_bytes)
        return self._loaded[device_index]

    @staticmethod
    def compile_together(binaries: Iterable["CudaBinary"]) -> None:
        """Compile on several threads, and load onto the current device."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(CudaBinary.compile, binaries := list(binaries)))
        for binary in binaries:
            binary.load(torch.cuda.current_device())


_shared_binary = functools.cache(CudaBinary)


@functools.lru_cache(maxsize=4096)
def _configure(
    stream: int, grid: tuple[int, int, int], threads: int, shared_bytes: int, cooperative: bool
) -> Any:
    """Any launch but a cooperative one may begin while the stream's last kernel ends."""
    attribute = driver.CUlaunchAttribute()
    if cooperative:
        attribute.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    else:
        attribute.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    return config


class HopperLaunch:
    def __init__(self, problem: Problem, config: Config, may_use_barrier: bool = True) -> None:
        self._recipe = problem, config
        self.plan = LaunchPlan(problem, config, may_use_barrier)
        self.binaries = (_shared_binary(self.plan.source),)
        self._device_index = problem.variant.torch_device.index
        # Scratch is counted in the output's elements, as naming a dtype or device takes host time.
        self._scratch_size = -(-self.plan.scratch_bytes // problem.variant.dtypes.out.itemsize)
        self._by_stream: dict[int, list[tuple[Any, Any]]] = {}

    def _launches_on(self, stream: int) -> list[tuple[Any, Any]]:
        """The driver's configuration and function, for each launch."""
        plan, loaded = self.plan, self.binaries[0].load(self._device_index)
        sizes = (plan.grid.programs, 1, 1), plan.threads, loaded.shared_bytes
        launches = [(_configure(stream, *sizes, plan.cooperative), loaded.decode)]
        if plan.combine_grid is not None:
            config = _configure(stream, plan.combine_grid, _COMBINE_THREADS, 0, False)
            launches.append((config, loaded.combine))
        self._by_stream[stream] = launches
        return launches

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        scratch_address = 0
        if self._scratch_size:  # it is fresh, so concurrent calls and graphs each have their own
            scratch = out.new_empty(self._scratch_size)
            scratch_address = scratch.data_ptr()
        lse_address = 0 if lse is None else lse.data_ptr()
        packed = self.plan.pack(operands, factors, out.data_ptr(), lse_address, scratch_address)
        # The driver takes an array of pointers to the parameters, and there is only one of those.
        pointer = ctypes.c_char_p(packed)
        parameters = ctypes.addressof(pointer)
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        for config, function in self._by_stream.get(stream) or self._launches_on(stream):
            (error,) = driver.cuLaunchKernelEx(config, function, parameters, 0)
            if not error:
                continue
            if error == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
                _make_current(self._device_index)
                checked(driver.cuLaunchKernelEx(config, function, parameters, 0))
            elif error == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
                # The stream has only a part of the GPU, as in a green context.
                HopperLaunch(*self._recipe, may_use_barrier=False)(operands, factors, out, lse)
            else:
                checked((error,))
