"""FlashMLA's decode and sparse prefill, as DeepSeek's, SGLang's and vLLM's forks offer them.

The names below are public. docs/flash-mla.md says which imports to change.
"""

from .decoding import flash_mla_with_kvcache, flash_mla_with_kvcache_fp8
from .metadata import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)
from .prefill import flash_mla_sparse_fwd
from .results import merge_shards

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "merge_shards",
]
