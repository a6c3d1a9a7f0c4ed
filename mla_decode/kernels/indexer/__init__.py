"""The indexer's scores: an op of its own, which shares no scheduler with the decode kernels."""
