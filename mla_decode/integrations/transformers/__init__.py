"""Make a loaded transformers model decode through `mla_decode`."""

from .switch import disable, enable

__all__ = ["disable", "enable"]
