"""Building a kernel with NVRTC, and keeping the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..fallback import Missing

SOURCE_FOLDER = Path(__file__).with_name("cuda")
# A product that is fused in one place and not in another would break batch invariance.
_OPTIONS = "-arch=sm_90a", "-std=c++20", "-default-device", "--fmad=false", "--ptxas-options=-v"
_OLDEST_NVRTC = 12, 6  # which is the oldest that torch 2.10 brings


class Source(NamedTuple):
    kernel: str  # the name of its file in cuda/, such as "memory_bound"
    variant_header: str


class Built(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report


def checked(result: tuple[Any, ...]) -> Any:
    """What a call of `cuda.bindings` returns after its status: nothing, a value or several."""
    if result[0]:
        raise RuntimeError(f"CUDA reports {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return checked(nvrtc.nvrtcVersion())


@functools.cache
def nvrtc_refusal() -> Missing | None:
    fix = "`pip install cuda-bindings`, and NVRTC of the same major version as torch's CUDA"
    try:
        version = nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return Missing(f"NVRTC does not load ({str(error).splitlines()[0]}): {fix}")
    if version < _OLDEST_NVRTC:
        return Missing("NVRTC {}.{} is older than {}.{}: ".format(*version, *_OLDEST_NVRTC) + fix)
    return None


@functools.cache
def read_sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(SOURCE_FOLDER.glob("*.cu*"))}


def build(source: Source) -> Built:
    from cuda.bindings import nvrtc

    name, files = f"{source.kernel}.cu", read_sources() | {"variant.h": source.variant_header}
    texts, names = [text.encode() for text in files.values()], [n.encode() for n in files]
    program = checked(
        nvrtc.nvrtcCreateProgram(files[name].encode(), name.encode(), len(files), texts, names)
    )
    try:
        options = [option.encode() for option in _OPTIONS]
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failure:
            raise RuntimeError(f"NVRTC cannot build {source}:\n{log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Built(bytes(cubin), log.decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_path(source: Source) -> Path:
    """Its name is a hash of all that shapes the binary."""
    key = repr((source, read_sources(), _OPTIONS, nvrtc_version()))
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mla_decode")
    folder = os.path.expanduser(os.environ.get("MLA_DECODE_CACHE") or home)
    return Path(folder, hashlib.sha256(key.encode()).hexdigest() + ".cubin")


def _checksum(path: Path, cubin: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + cubin).digest()


def cached_cubin(source: Source) -> bytes:
    """An entry ends in a checksum, and appears whole or not at all, so processes can share them."""
    path = cache_path(source)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[-32:] == _checksum(path, entry[:-32]):
            return entry[:-32]
    cubin = build(source).cubin
    with contextlib.suppress(OSError):  # the cache may be read-only, or the disk full
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            (written := Path(private, path.name)).write_bytes(cubin + _checksum(path, cubin))
            written.replace(path)
    return cubin
