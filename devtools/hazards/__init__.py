"""Checks a gfx950 or gfx942 listing for missing wait states and wait counts, without running it.

The compiler does not look inside inline assembly, and has faults of its own. This looks at every
instruction, on every path. See docs/amd.md.
"""

from ..listing import parse_listing
from .flow import Hazard, trace_flow
from .wait_counts import find_early_uses
from .wait_states import find_close_pairs

__all__ = ["Hazard", "find_hazards"]


def find_hazards(listing: str, arch: str) -> list[Hazard]:
    """`listing` is assembly, such as a compiled kernel's `asm["amdgcn"]`."""
    if arch not in ("gfx942", "gfx950"):
        raise ValueError(f"arch must be gfx942 or gfx950, whose rules are known, not {arch!r}")
    flow = trace_flow(parse_listing(listing))
    if not flow:
        raise ValueError("listing holds no instruction")
    return [*find_early_uses(flow), *find_close_pairs(flow, arch)]
