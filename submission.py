"""The leaderboard's entry point. To upload it, write one flat file with `mla-decode bundle`."""

from mla_decode import custom_kernel

__all__ = ["custom_kernel"]
