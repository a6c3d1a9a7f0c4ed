"""Scripts that measure. Run them from the repository's root, as `python -m benchmarks.NAME`."""
