"""Prints the hazards in AMD listings, such as the .amdgcn files in Triton's cache."""

import argparse
import sys
from pathlib import Path

from . import find_hazards

parser = argparse.ArgumentParser(prog="python -m devtools.hazards", description=__doc__)
parser.add_argument("listings", nargs="+", type=Path)
parser.add_argument("--arch", choices=["gfx942", "gfx950"], default="gfx950")
options = parser.parse_args()
clean = True
for path in options.listings:
    try:
        hazards = find_hazards(path.read_text(), options.arch)
    except (OSError, ValueError) as error:
        parser.error(f"{path}: {error}")
    print(f"{path}: {len(hazards)} hazards", *hazards, sep="\n  ")
    clean &= not hazards
sys.exit(not clean)
