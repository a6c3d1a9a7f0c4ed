"""Exact decode for DeepSeek's multi-head latent attention.

The names below are public, with those of the three modules among them. All else may change.
"""

from . import deep_gemm, flash_mla, indexer
from .api.compiling import warmup
from .api.conversions import dequantize, quantize_fp8, quantize_mxfp4, quantize_packed
from .api.decoding import decode
from .api.shards import merge_shards
from .api.writing import write_cache
from .formats.mxfp4 import Mxfp4Cache
from .formats.packed import PackedCache
from .formats.plain import DenseCache, Fp8Cache
from .leaderboard.entry import custom_kernel
from .leaderboard.inputs import generate_input
from .problem.addressing import BlockTable, Contiguous, ExtraCache, RoundRobin, TokenIndices, TopK
from .reference import reference_decode
from .runtime.table_file import TuningTable

__version__ = "0.2.0"

__all__ = [
    "BlockTable",
    "Contiguous",
    "DenseCache",
    "ExtraCache",
    "Fp8Cache",
    "Mxfp4Cache",
    "PackedCache",
    "RoundRobin",
    "TokenIndices",
    "TopK",
    "TuningTable",
    "custom_kernel",
    "decode",
    "deep_gemm",
    "dequantize",
    "flash_mla",
    "generate_input",
    "indexer",
    "merge_shards",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_packed",
    "reference_decode",
    "warmup",
    "write_cache",
]
