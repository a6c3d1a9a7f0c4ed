"""Runs `mla-decode` on an emulated AMD GPU of four compute units. Keep the shapes small.

python -m devtools.emulated_command gfx950 validate --shape 2x150
"""

import contextlib
import sys

import torch

from mla_decode.core.device import KNOWN_DEVICES, Device
from mla_decode.tools import cli

from .emulator import emulate

if sys.argv[1:2] not in (["gfx950"], ["gfx942"]) or torch.cuda.is_available():
    raise SystemExit(f"{__doc__}\nThe target is gfx950 or gfx942, and no real GPU may be visible.")

# This stands outside the test of `__name__`, as the child processes of `validate` need it too.
_arch, _emulation = sys.argv[1], contextlib.ExitStack()
KNOWN_DEVICES[torch.device("cpu")] = Device(f"emulated {_arch}", _arch, 4)
_emulation.enter_context(emulate(_arch))

if __name__ == "__main__":
    raise SystemExit(cli.main(sys.argv[2:]))
