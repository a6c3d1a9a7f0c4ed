"""Importing this mocks the C++ op that writes a 16-bit cache, which vLLM's CPU platform lacks."""

import torch
from vllm import _custom_ops


def _copy_into_cache(latent, rope, cache, slots, **unused):
    """It does not wait for a GPU, so a graph can capture it. Padding repeats the first token."""
    rows = torch.arange(len(slots), device=slots.device) * (slots >= 0)
    where = slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]
    cache[where] = torch.cat([latent[rows], rope[rows]], 1)


_custom_ops.concat_and_cache_mla = _copy_into_cache
