"""The first part of a sparse model's step: scoring every key, so that the best can be selected.

The names below are public. docs/indexer.md shows them at work.
"""

from ..formats.index import IndexCache
from ..problem.scoring import Spans
from .caches import quantize, write_cache
from .compiling import warmup
from .reference import reference_scores
from .scoring import scores

__all__ = ["IndexCache", "Spans", "quantize", "reference_scores", "scores", "warmup", "write_cache"]
