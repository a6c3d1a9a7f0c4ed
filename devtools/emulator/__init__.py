"""Runs the machine code that Triton emits for gfx950 and gfx942 on a CPU. See docs/amd.md."""

from .driver import EmulatedGpu, emulate
from .listing import Unsupported
from .wave import Fault
from .workgroup import ORDERS

__all__ = ["ORDERS", "EmulatedGpu", "Fault", "Unsupported", "emulate"]
