"""Runs the machine code that Triton emits for gfx950 and gfx942 on a CPU. See docs/amd.md."""

from ..listing import Unsupported
from .driver import EmulatedGpu, emulate
from .wave import Fault
from .workgroup import ORDERS

__all__ = ["ORDERS", "EmulatedGpu", "Fault", "Unsupported", "emulate"]
