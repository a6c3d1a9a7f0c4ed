"""Numbers as callers pass them, Python's or NumPy's."""

import numbers
import operator
from typing import Any

# Kernels hold a factor in fp32, and multiply it by log2(e).
LARGEST_FACTOR = 2.0**127


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None


def finite_number(name: str, value: Any) -> float:
    """A factor that stays finite in a kernel."""
    if type(value) is not float and type(value) is not int:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    if not -LARGEST_FACTOR <= value <= LARGEST_FACTOR:
        raise ValueError(f"{name} must be finite, and at most 2^127 in magnitude, not {value}")
    return float(value)
