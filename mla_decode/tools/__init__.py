"""The `mla-decode` command."""
