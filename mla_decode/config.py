"""How the Triton backend tiles a shape and divides it, as pure functions of shape and device."""

from typing import NamedTuple

from .hardware import Hardware
from .problem import Shape

# Relative L2 error that each kind of arithmetic is held to. All but "exact" are opt-in.
ERROR_LIMITS = {"exact": 5e-3, "native-fp8": 5e-2, "hardware-mxfp4": 5e-3}


class Tiling(NamedTuple):
    kernel: str  # "hopper" or "portable"
    tile: int  # tokens per loop step
    rows: int  # query rows, which are (token, head) pairs, per program
    warps: int
    stages: int
    arithmetic: str = "exact"


class LaunchConfig(NamedTuple):
    tiling: Tiling
    workers: int  # equal parts into which the batch's tokens are divided


# (tile, rows, warps, stages), the default for each number of rows first. Stored tuning tables name
# these, so an entry may be added or moved but never dropped.
_HOPPER_TILINGS = {
    "16-bit": [(64, 16, 4, 2), (64, 32, 4, 2), (64, 64, 8, 2)],
    "fp8": [(64, 16, 8, 2), (64, 16, 8, 3), (128, 32, 8, 2)],
    "mxfp4": [(128, 16, 8, 2), (128, 16, 8, 4), (128, 32, 8, 3)],
}
_16_BIT = ("bf16", "fp16")
_GFX950_TILINGS = [(64, 16, 4, 2), (32, 16, 4, 2)]
_PORTABLE_TILINGS = [(32, 16, 4, 2), (16, 16, 4, 2)]  # these fit 64 KiB of shared memory


def offered_tilings(kv_format: str, arch: str) -> list[Tiling]:
    """Every tiling for this format and architecture, the preferred first."""
    tilings = []
    if arch == "sm_90" and kv_format != "fp8_fnuz":
        family = "16-bit" if kv_format in _16_BIT else kv_format
        tilings += [Tiling("hopper", *sizes) for sizes in _HOPPER_TILINGS[family]]
    portable = _GFX950_TILINGS if arch == "gfx950" else _PORTABLE_TILINGS
    tilings += [Tiling("portable", *sizes) for sizes in portable]
    if arch == "gfx950" and kv_format == "fp8":
        tilings += [Tiling("portable", tile, 16, 4, 2, "native-fp8") for tile in (64, 128)]
    if arch == "gfx950" and kv_format == "mxfp4":
        tilings += [Tiling("portable", 64, 16, 4, 2, "hardware-mxfp4")]
    return tilings


def count_lanes(shape: Shape, tiling: Tiling, cores: int) -> int:
    """Programs that read the same tokens at the same time, so that all but one find them in L2."""
    return min(-(-shape.heads * shape.q_len // tiling.rows), 8, cores)


def most_workers(shape: Shape, tiling: Tiling, cores: int) -> int:
    """Hopper's programs wait for each other, so they must all be resident at once."""
    programs = min(cores, 256) if tiling.kernel == "hopper" else 4 * cores
    return programs // count_lanes(shape, tiling, cores)


def default_workers(shape: Shape, tiling: Tiling, cores: int) -> int:
    resident = 2 if tiling.kernel == "portable" and tiling.tile < 64 else 1
    most = min(
        resident * cores // count_lanes(shape, tiling, cores), most_workers(shape, tiling, cores)
    )
    most = max(1, min(most, shape.batch * -(-shape.kv_len // tiling.tile)))
    # Half of Hopper's cores can read a 16-bit cache at full speed. So in a short call it pays to
    # have one worker for each sequence, which leaves nothing to merge if lengths are equal.
    short = shape.batch * shape.kv_len <= 2**16 and shape.heads * shape.q_len <= 16
    enough = tiling.kernel == "hopper" and shape.kv_format in _16_BIT and shape.batch > 0.45 * cores
    if short and enough and shape.batch <= most:
        return shape.batch
    # If lengths are equal, cuts between sequences save merging, which is worth a few idle cores.
    for workers in range(most, most * 9 // 10, -1):
        if workers % shape.batch == 0 or shape.batch % workers == 0:
            return workers
    return most


def default_config(shape: Shape, hardware: Hardware, kernel: str, invariant: bool) -> LaunchConfig:
    tilings = offered_tilings(shape.kv_format, hardware.arch)
    tilings = [t for t in tilings if t.kernel == kernel and t.arithmetic == "exact"]
    rows = shape.heads if invariant else shape.heads * shape.q_len  # q_len varies with batch mates
    tiling = min(tilings, key=lambda t: (-(-rows // t.rows), t.rows))
    return LaunchConfig(tiling, default_workers(shape, tiling, hardware.cores))
