"""Seeded random `decode` calls, which mix every feature with every other.

A seed has two parts. `seed // CALLS_PER_FORM` gives the call's *form*, which is all that a kernel
is compiled for. The rest gives its *batch*: the sizes, the values and the split. So a thousand
seeds in a row share their compiled kernels.
"""

import math
import random

import torch

from mla_decode.formats.catalog import FORMATS as CATALOG
from mla_decode.formats.catalog import format_named
from tests.support.calls import PATTERNS, Batch, Call, Form
from tests.support.cases import ADDRESSINGS, FORMATS, PACKED_FORMATS, TASK_FORMATS

CALLS_PER_FORM = 1000
# Forms take these in turn, so that a short run meets them all. The lengths share no factor.
_FORMATS = [*FORMATS, *PACKED_FORMATS, *TASK_FORMATS]
_ADDRESSINGS = [*ADDRESSINGS, "topk", "paged", "topk", "paged"]


def _draw_form(number):
    draw = random.Random(f"form {number}")
    kv_format, addressing = (each[number % len(each)] for each in (_FORMATS, _ADDRESSINGS))
    width = None
    if kv_format in FORMATS and kv_format != "mxfp4":
        width = draw.choices([576, 512, 320, 288, 160], [6, 2, 1, 1, 1])[0]
    first = format_named(kv_format, width)
    parts = [section.width for section in first.sections]

    extra = shard = None
    if addressing == "topk" and draw.random() < 0.6:
        alike = [f.name for f in CATALOG if [section.width for section in f.sections] == parts]
        usual = "v4.1-fp4" if kv_format == "v4.1-fp8" else kv_format
        extra = draw.choice([kv_format, usual, draw.choice(alike)])
    if addressing != "topk" and draw.random() < 0.25:
        ranks = draw.choice([2, 3, 8])
        shard = draw.randrange(ranks), ranks, draw.choice([1, 1, 3, 16, 64])
    q_dtype = torch.float16 if draw.random() < 0.2 else torch.bfloat16
    usual_heads = draw.choice([1, 8, 16, 16, 32, 64, 128])
    return Form(
        kv_format=kv_format,
        width=first.key_width,
        addressing=addressing,
        page_size=draw.choice([1, 2, 7, 16, 32, 48, 64, 64, 128, 256]),
        heads=draw.choice([usual_heads, usual_heads, draw.randint(1, 40), draw.randint(1, 144)]),
        causal=draw.random() < 0.75,
        ragged=draw.random() < 0.6,
        sink=shard is None and draw.random() < 0.4,
        extra=extra,
        shard=shard,
        batch_invariant=draw.random() < 0.15,
        lse=draw.random() < 0.8,
        q_dtype=q_dtype,
        q_pair=len(parts) == 2 and draw.random() < 0.3,
        out=draw.choice([None, q_dtype, torch.float32]),
        index_dtype=draw.choice([torch.int32, torch.int32, torch.int64]),
        strides=draw.choices(["dense", "aligned", "odd"], [3, 2, 1])[0],
        other_scales=draw.random() < 0.5,
        strides_seed=number,
        tiling=draw.randint(1, 60) if draw.random() < 0.25 else None,
    )


def _draw_sizes(draw, form, work):
    """Lengths and query counts that take about `work` products of 16 rows by 32 tokens."""
    varies = form.ragged and form.addressing != "topk"
    blocks = -(-form.heads // 16)
    size = draw.choice([1, 2, 3, draw.randint(4, 40), draw.choice([128, 256, 512]) + 1])
    size += draw.randint(-2, 30) * (size > 128)
    q_len = draw.choice([1, 1, 2, 3, draw.randint(4, 20)])
    q_len = min(q_len, max(work // (6 * blocks), 1))
    if not varies:  # even an empty sequence has rows to clear
        size = min(size, max(work // (q_len * blocks * (1 if form.ragged else 3) * 2), 1))
    lengths, q_lens = [0] * size, [0 if varies else q_len] * size
    busy = min(size, max(work // (4 * q_len * blocks), 1))
    longest = max(32 * work // (busy * q_len * blocks * (2 if form.extra else 1)), 40)
    equal = draw.random() < 0.15 and draw.randint(1, longest)
    for sequence in draw.sample(range(size), busy):
        edge = 2 ** draw.randint(4, int(math.log2(longest))) + draw.randint(-1, 1)
        choices = [0, draw.randint(1, q_len + 1), edge, *draw.sample(range(1, longest), 4)]
        lengths[sequence] = equal or draw.choice(choices)
        if varies:
            q_lens[sequence] = draw.choice([q_len, q_len, draw.randint(0, q_len)])
    return lengths, q_lens


def _draw_batch(draw, form, most_work, sms):
    work = max(int(most_work * draw.random() ** 3), min(most_work, 40))
    padded = form.ragged and form.addressing != "topk"
    narrow = form.q_dtype == torch.float16 or {"fp16", "v4.1-fp4"} & {form.kv_format, form.extra}
    pattern = draw.choice(list(PATTERNS)), draw.choice([3, 10, 30, 60, 90, 120, 250])
    return Batch(
        *_draw_sizes(draw, form, work),
        padding=(draw.choice([0, 0, 1]) * padded, draw.choice([0, 0, 1, 3]) * padded),
        token_entries=form.addressing == "topk" and draw.random() < 0.5,
        stale=draw.choice([0, 0, 1, 3]) * padded,
        holes=draw.choice([0, 0, 0.1, 0.7]) * (form.addressing in ("indices", "topk")),
        spread=draw.choice([0.1, 1, 1, 4, 12, 40]),
        pattern=draw.choice([None, pattern]),
        power=draw.choice([0, draw.randint(-3, 3) if narrow else draw.randint(-30, 30)]),
        block_powers=draw.choice([0, 0, 2, 6]),
        partitions=draw.choice([None, 1, draw.randint(2, 7), draw.randint(2, 2 * sms)]),
        max_sms=draw.choice([None, None, None, draw.randint(1, 3), draw.randint(1, sms + 1)]),
    )


def draw_call(seed, most_work, sms):
    """The call that a seed stands for. `most_work` and `sms` fit its size to the device."""
    form = _draw_form(seed // CALLS_PER_FORM)
    return Call(form, _draw_batch(random.Random(f"batch {seed}"), form, most_work, sms), seed)
