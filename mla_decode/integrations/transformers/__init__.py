"""Make a loaded transformers model decode through `mla_decode`."""

from .cost import measure_cache_format
from .switch import disable, enable

__all__ = ["disable", "enable", "measure_cache_format"]
