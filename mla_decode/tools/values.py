"""The values of flags, as users type them."""

import argparse
import os
import re
import sys
from fractions import Fraction
from pathlib import Path

STDOUT = Path("/dev/stdout")  # also spelled "-"
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d+)?) ?([km]?)")
_MULTIPLES = {"": 1, "k": 2**10, "m": 2**20}


def count(text: str) -> int:
    """Such as 2048, 2,048 or 2k."""
    match = _COUNT.fullmatch(text.strip().lower())
    value = Fraction(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]] if match else 0
    if value < 1 or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(value)


def shape(text: str) -> tuple[int, int]:
    """A batch and a length. A comma parts them only if nothing else does, as in 4,1024."""
    parts = re.split("[x\N{MULTIPLICATION SIGN}*/]", text.lower())
    if len(parts) == 1:
        parts = text.split(",")
    if len(parts) != 2:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not BATCHxLENGTH, such as 4x1024 or 32/8k. Put spaces between shapes"
        )
    return count(parts[0]), count(parts[1])


def word(text: str) -> str:
    return text.strip().lower()


def addressing(text: str) -> str:
    return word(text).replace("top-k", "topk")


def model(text: str) -> str:
    """Also with its publisher, as in deepseek-ai/DeepSeek-V3."""
    return word(text).rpartition("/")[2]


def output_path(text: str) -> Path:
    """Checked first, so that no long run ends unable to save."""
    path = STDOUT if text == "-" else Path(text).expanduser()
    if path.is_dir() or text.endswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder, not a file")
    if path.exists():
        if path != STDOUT and not os.access(path, os.W_OK):
            raise argparse.ArgumentTypeError(f"{path} cannot be written to")
    elif not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{path.parent} is not a folder that can be written to")
    return path


def write_output(path: Path, text: str) -> None:
    if path == STDOUT:  # opening it afresh would empty a file that the shell appends to
        sys.stdout.write(text)
    else:
        path.write_text(text, encoding="utf-8")
