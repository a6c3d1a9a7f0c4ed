"""The emulator as a Triton driver, so that kernels are compiled and launched as for a real GPU."""

import contextlib
import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from ..hazards import find_hazards
from .program import Program
from .wave import Fault
from .workgroup import run_grid

_LDS_BYTES = {"gfx950": 160 * 1024, "gfx942": 64 * 1024}
_emulated_archs = set()
_read = functools.lru_cache(32)(Path.read_text)
_program = functools.lru_cache(32)(Program)


class Launch(NamedTuple):
    name: str
    listing: str
    trace: list | None  # the instructions that the first wave executed


def _flatten(types, values):
    """The (type, value) of each argument that is passed at run time."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _encode(kind, value, size):
    if kind.startswith("*"):
        value = 0 if value is None else value.data_ptr()
    if kind in ("fp32", "fp64"):
        return struct.pack("f" if kind == "fp32" else "d", value)
    return int(value).to_bytes(size, "little", signed=kind.startswith("i"))


def _pack_arguments(listing, given, grid, threads):
    given = [*given, ("*i8", None), ("*i8", None)]  # Triton appends two pointers to scratch
    hidden = {f"hidden_block_count_{axis}": n for axis, n in zip("xyz", grid, strict=True)}
    hidden |= {"hidden_group_size_x": threads, "hidden_group_size_y": 1, "hidden_group_size_z": 1}
    packed = bytearray(-(-listing.descriptor["kernarg_size"] // 64) * 64)  # loads may be widened
    for offset, size, role in listing.arguments:
        kind, value = ("u32", hidden.get(role, 0)) if role.startswith("hidden") else given.pop(0)
        packed[offset : offset + size] = _encode(kind, value, size)
    assert not given, "the kernel takes fewer arguments than its signature has"
    return torch.frombuffer(packed, dtype=torch.uint8)


class _Launcher:
    """Made once for each compiled kernel. It refuses one with hazards, which no run would show."""

    def __init__(self, source, metadata):
        self.types, self.metadata = list(source.signature.values()), metadata
        self.path = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.amdgcn"))
        if hazards := find_hazards(_read(self.path), metadata.target.arch):
            raise Fault("\n".join([f"{self.path} has hazards:", *map(str, hazards)]))

    def __call__(self, x, y, z, queue, function, packed, launch, on_entry, on_exit, *values):
        gpu, metadata, grid = driver.active, self.metadata, (x, y, z)
        text = _read(self.path)
        program = _program(gpu.edit(text) if gpu.edit else text, metadata.target.arch)
        given = list(_flatten(self.types, values))
        arguments = _pack_arguments(program.listing, given, grid, 64 * metadata.num_warps)
        pointers = [value for kind, value in given if kind[0] == "*" and value is not None]
        tensors = [value if torch.is_tensor(value) else value.base for value in pointers]
        trace = [] if gpu.tracing else None
        gpu.launches.append(Launch(metadata.name, text, trace))
        sizes = metadata.num_warps, metadata.shared
        run_grid(program, grid, *sizes, arguments, tensors, gpu.order, trace)


class EmulatedGpu:
    """A Triton driver whose device memory is the CPU's tensors.

    `order` is one of ORDERS. `edit` may change each listing's text before it runs. `launches`
    collects what ran, with traces if `tracing`.
    """

    launcher_cls = _Launcher

    def __init__(self, arch, order="shuffled", edit=None, tracing=False):
        self.arch, self.order, self.edit, self.tracing = arch, order, edit, tracing
        self.launches = []
        self.utils = self

    def get_current_target(self):
        return GPUTarget("hip", self.arch, 64)

    def get_current_device(self):
        return self.arch  # Triton keeps compiled kernels apart by device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_device_properties(self, device):
        return {"max_shared_mem": _LDS_BYTES[device], "arch": device, "warpSize": 64}

    def load_binary(self, name, binary, shared, device):
        """Module, function, registers, spills and most threads. No module: nothing to unload."""
        return None, name, 0, 0, 1024


@contextlib.contextmanager
def emulate(arch, **settings):
    """Inside, Triton kernels on CPU tensors run as `arch` code. TRITON_INTERPRET must be off."""
    _emulated_archs.add(arch)
    if len(_emulated_archs) > 1:  # Triton would keep the first one's conversions of fp8
        raise RuntimeError("a process can compile for only one AMD architecture")
    previous, gpu = driver._active, EmulatedGpu(arch, **settings)
    driver.set_active(gpu)
    try:
        yield gpu
    finally:
        driver.set_active(previous)
