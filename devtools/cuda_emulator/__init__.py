"""Runs the source of Hopper's kernels on a CPU, built by g++. See docs/hopper.md.

It shows their logic: schedule, addresses, layouts, barriers and roundings. It shows nothing of the
machine code, of memory fences, or of time.
"""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mla_decode.kernels.hopper import HopperKernel
from mla_decode.kernels.hopper.compiler import Source, read_sources
from mla_decode.kernels.hopper.plan import LaunchPlan
from mla_decode.kernels.interface import Config
from mla_decode.problem.call import Factors, Operands
from mla_decode.problem.describe import Problem

_HERE = Path(__file__).parent
_LIBRARIES = Path("~/.cache/mla_decode/emulator").expanduser()
_COMPILER = (
    "g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-gnu-unique",
    "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-fcf-protection=none",
)  # fmt: skip


class Fault(RuntimeError):
    """A kernel did what a GPU would not allow, or would never finish."""


@functools.cache
def _build(source: Source, replaced: tuple[tuple[str, str], ...]) -> Any:
    """The emulator's files take the place of the kernels' own, and `replaced` that of either."""
    own = {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]*"))}
    files = read_sources() | own | {"variant.h": source.variant_header} | dict(replaced)
    names = f'-DKERNEL_FILE="{source.kernel}.cu"', f"-DKERNEL_NAME={source.kernel}_kernel"
    command = *_COMPILER, *names, "launch.cpp", "-o", "built.so"
    key = hashlib.sha256(repr((files, command)).encode()).hexdigest()
    if not (library := _LIBRARIES / f"{key}.so").exists():
        _LIBRARIES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_LIBRARIES) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "built.so").replace(library)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


def run_plan(
    plan: LaunchPlan,
    operands: Operands,
    factors: Factors,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    files: dict[str, str],
) -> None:
    """`files` are sources to add or replace, by name. Scratch starts as NaN."""
    scratch = torch.full((plan.scratch_bytes,), 0xFF, dtype=torch.uint8)
    addresses = out.data_ptr(), 0 if lse is None else lse.data_ptr(), scratch.data_ptr()
    packed = plan.pack(operands, factors, *addresses)
    storages = [tensor.untyped_storage() for tensor in operands if tensor is not None]
    bounds = [at for s in storages for at in (s.data_ptr(), s.data_ptr() + s.nbytes())]
    seed = zlib.crc32(repr((plan.source, plan.grid, out.shape)).encode())  # of the threads' order
    fault = _build(plan.source, tuple(files.items()))(
        packed, len(packed), plan.grid.programs, (ctypes.c_uint * 3)(*plan.combine_grid or ()),
        (ctypes.c_uint64 * len(bounds))(*bounds), len(storages), seed,
    )  # fmt: skip
    if fault:
        raise Fault(fault.decode())


@contextlib.contextmanager
def emulate_hopper(edit: tuple[str, str] | None = None) -> Iterator[None]:
    """Inside, Hopper's kernels run on CPU tensors. `edit` replaces a text of theirs by another."""
    files = {}
    if edit is not None:
        files = {n: text.replace(*edit) for n, text in read_sources().items() if edit[0] in text}
        if not files:
            raise ValueError(f"no source holds {edit[0]!r}")

    def prepare(_: HopperKernel, problem: Problem, config: Config) -> Any:
        launch: Any = functools.partial(run_plan, LaunchPlan(problem, config), files=files)
        launch.binaries = ()
        return launch

    with mock.patch.multiple(HopperKernel, prepare=prepare, compiler_refusal=lambda *_: None):
        yield
