"""The sparse calls that the gfx950 kernel's tests share, and with them their compiled kernels."""

import pytest

from mla_decode import ExtraCache
from tests.support.cases import DEVICE, normal
from tests.support.selections import selection, sparse_case

# The first cache, any second, and the heads. The quick ones have waves that share their tiles.
GFX950_SPARSE_CACHES = [
    ("v3.2", None, 32),
    ("v4", None, 64),
    *(
        pytest.param(*call, marks=pytest.mark.slow)
        for call in [
            ("v3.2", None, 16),
            ("v3.2-no-rope", None, 64),
            ("v4", "v4", 16),
            ("mxfp4-no-rope", None, 16),
            ("v4.1-fp8", "v4.1-fp4", 16),
            ("v4.1-fp8", "v4.1-fp4", 64),
        ]
    ),
]


def two_cache_case(first, second, count, first_lengths, second_lengths, heads=16):
    """Each query token reads so many of its `count` picks from each cache, and has a sink."""
    shape = len(first_lengths), count
    case = sparse_case(first, shape, first_lengths, heads, 3.0, sink=normal(heads).to(DEVICE))
    if second is not None:
        picks = selection(second, shape, second_lengths, page_size=2, seed=3, gain=1.3)
        case.options["extra"] = ExtraCache(*picks)
    return case
