"""Inputs for the tests of top-k addressing."""

import torch

from mla_decode import TopK
from mla_decode.formats.catalog import format_named
from tests.support.cases import DEVICE, Case, ints, make_cache, normal


def selection(kv_format, shape, lengths=None, page_size=16, seed=0, gain=1.0):
    """A cache of 192 slots, and picks from it that repeat and skip. All that is not read is NaN."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(-20, 150, shape, generator=generator).clamp(min=-1)
    if lengths is not None:
        unread = torch.arange(shape[-1]) >= torch.tensor(lengths).view(-1, *[1] * (len(shape) - 1))
        indices = indices.masked_fill(unread, 170)
    values = normal(192, format_named(kv_format).key_width, seed=seed + 1) * gain
    values[~torch.isin(torch.arange(192), indices) | (torch.arange(192) == 170)] = torch.nan
    cache = make_cache(values.unflatten(0, (-1, page_size)), kv_format)
    return cache, TopK(ints(indices), None if lengths is None else ints(lengths))


def sparse_case(kv_format, shape, lengths=None, heads=16, q_gain=8.0, **options):
    tokens, width = torch.Size(shape[:-1]).numel(), format_named(kv_format).key_width
    q = (normal(tokens, heads, width, seed=7) * q_gain).to(DEVICE, torch.bfloat16)
    return Case(q, *selection(kv_format, shape, lengths), {"sm_scale": width**-0.5, **options})
