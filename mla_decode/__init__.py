"""Exact decode for DeepSeek's multi-head latent attention.

The names below and the module `mla_decode.flash_mla` are public. All else may change.
"""

from . import flash_mla
from . import ops as _ops  # noqa: F401  (registers the torch.library ops)
from .addressing import BlockTable, Contiguous, TokenIndices
from .api import decode
from .formats import DenseCache, Fp8Cache, Mxfp4Cache
from .inputs import generate_input
from .leaderboard import custom_kernel
from .quantize import quantize_fp8, quantize_mxfp4
from .reference import reference_decode
from .shards import merge_shards
from .table import TuningTable
from .widen import dequantize
from .write import write_cache

__all__ = [
    "BlockTable",
    "Contiguous",
    "DenseCache",
    "Fp8Cache",
    "Mxfp4Cache",
    "TokenIndices",
    "TuningTable",
    "custom_kernel",
    "decode",
    "dequantize",
    "flash_mla",
    "generate_input",
    "merge_shards",
    "quantize_fp8",
    "quantize_mxfp4",
    "reference_decode",
    "write_cache",
]
