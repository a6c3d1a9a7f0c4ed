"""Seeded random `decode` calls, which mix every feature with every other.

A seed has two parts. `seed // CALLS_PER_FORM` gives the call's *form*, which is all that a kernel
is compiled for. The rest gives its *batch*: the sizes, the values and the split. So a thousand
seeds in a row share their compiled kernels.
"""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple

import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    ExtraCache,
    Fp8Cache,
    RoundRobin,
    TokenIndices,
    TopK,
    quantize_mxfp4,
)
from mla_decode.formats.catalog import FORMATS as CATALOG
from mla_decode.formats.catalog import format_named
from tests.support.cases import (
    ADDRESSINGS,
    DEVICE,
    FORMATS,
    PACKED_FORMATS,
    TASK_FORMATS,
    Case,
    indptr,
    ints,
    make_cache,
    scattered,
)

CALLS_PER_FORM = 1000
# Forms take these in turn, so that a short run meets them all. The lengths share no factor.
_FORMATS = [*FORMATS, *PACKED_FORMATS, *TASK_FORMATS]
_ADDRESSINGS = [*ADDRESSINGS, "topk", "paged", "topk", "paged"]

# What each adds to the scores, as a share of its height, at fractions `at` of a sequence.
_PATTERNS = {
    "rising": lambda at, peak: at,
    "level": lambda at, peak: torch.ones_like(at),
    "step": lambda at, peak: (at >= at[peak]).float(),
    "peak": lambda at, peak: (at == at[peak]).float(),
}
_PATTERN_COLUMNS = 32  # the last of each key


class Form(NamedTuple):
    kv_format: str
    width: int
    addressing: str
    page_size: int
    heads: int
    causal: bool
    ragged: bool  # whether there is a qo_indptr or, under top-k, lengths
    sink: bool
    extra: str | None  # the second cache's format
    shard: tuple[int, int, int] | None  # rank, ranks, block
    batch_invariant: bool
    lse: bool
    q_dtype: torch.dtype
    q_pair: bool
    out: torch.dtype | None
    index_dtype: torch.dtype
    strides: str  # "dense", "aligned" or "odd"
    other_scales: bool  # fp8's as a number, MXFP4's padded, and v3.2's no powers of two
    tiling: int | None  # among the kernel's exact ones, in place of its default


class Batch(NamedTuple):
    lengths: list[int]  # in a shard, the whole sequences have about `ranks` times as many
    q_lens: list[int]
    padding: tuple[int, int]  # tokens of q before the first sequence's, and behind the last's
    stale: int  # sequences behind a fall in qo_indptr
    holes: float  # the share of indices that are -1
    spread: float  # of the scores, in nats
    pattern: tuple[str, int] | None  # with its height in nats
    power: int  # of two, by which the cache's values are large
    block_powers: int  # the most by which a block of 32 differs from that, either way
    partitions: int | None
    max_sms: int | None


def draw_form(number):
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
        tiling=draw.randrange(60) if draw.random() < 0.25 else None,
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
    pattern = draw.choice(list(_PATTERNS)), draw.choice([3, 10, 30, 60, 90, 120, 250])
    return Batch(
        *_draw_sizes(draw, form, work),
        padding=(draw.choice([0, 0, 1]) * padded, draw.choice([0, 0, 1, 3]) * padded),
        stale=draw.choice([0, 0, 1, 3]) * padded,
        holes=draw.choice([0, 0, 0.1, 0.7]) * (form.addressing in ("indices", "topk")),
        spread=draw.choice([0.1, 1, 1, 4, 12, 40]),
        pattern=draw.choice([None, pattern]),
        power=draw.choice([0, draw.randint(-3, 3) if narrow else draw.randint(-30, 30)]),
        block_powers=draw.choice([0, 0, 2, 6]),
        partitions=draw.choice([None, 1, draw.randint(2, 7), draw.randint(2, 2 * sms)]),
        max_sms=draw.choice([None, None, None, draw.randint(1, 3), draw.randint(1, sms + 1)]),
    )


class RandomCall:
    """The call that a seed stands for. `most_work` and `sms` fit its size to the device."""

    def __init__(self, seed, most_work, sms):
        self._seed, self._draw = seed, random.Random(f"batch {seed}")
        self.form = draw_form(seed // CALLS_PER_FORM)
        self.batch = _draw_batch(self._draw, self.form, most_work, sms)
        self._generator = torch.Generator().manual_seed(seed)

    def __str__(self):
        def show(value):
            if isinstance(value, list) and len(value) > 8:
                return f"({len(value)} of up to {max(value)})"
            return str(value).removeprefix("torch.").replace(" ", "")

        fields = self.form._asdict() | self.batch._asdict()
        return " ".join(f"{name}={show(value)}" for name, value in fields.items() if value)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self._generator)

    def _with_holes(self, indices):
        holes = torch.rand(indices.shape, generator=self._generator) < self.batch.holes
        return indices.masked_fill(holes, -1)

    def _ints(self, values):
        return ints(values, self.form.index_dtype)

    def _fill_cache(self, kv_format, slots, sequences):
        """A cache in which all is NaN but the slots of `sequences`, which are lists of them."""
        form, batch = self.form, self.batch
        values = self._normal(slots // form.page_size + 2, form.page_size, form.width)
        rows = values.view(-1, form.width // 32, 32)
        powers = torch.arange(-batch.block_powers, batch.block_powers + 1.0)
        gains = 2**powers / (4**powers).mean().sqrt()  # which leave the scores' spread as it is
        rows *= gains[self._integers(0, len(gains), *rows.shape[:2], 1)]
        rows, read = rows.flatten(1), torch.zeros(len(rows), dtype=torch.bool)
        for sequence in sequences:
            sequence = sequence[sequence >= 0]
            read[sequence] = True
            if batch.pattern and len(sequence):
                at, peak = torch.linspace(0, 1, len(sequence)), self._draw.randrange(len(sequence))
                rows[sequence, -_PATTERN_COLUMNS:] = _PATTERNS[batch.pattern[0]](at, peak)[:, None]
        rows[~read] = torch.nan
        return self._quantize(values * 2.0**batch.power, kv_format)

    def _quantize(self, values, kv_format):
        if self.form.other_scales and kv_format == "mxfp4" and self.form.strides == "dense":
            return quantize_mxfp4(values.to(DEVICE), padded=True)
        cache = make_cache(values, kv_format)
        if self.form.other_scales and kv_format.startswith("fp8"):
            return Fp8Cache(cache.data, cache.scale.item())
        if self.form.other_scales and kv_format.startswith("v3.2"):
            scales = cache.data[..., 512:528].view(torch.float32)
            scales *= (self._normal(*scales.shape).to(DEVICE) / 8).exp()
        return cache

    def _sequences(self, lengths):
        """A cache that holds sequences of these lengths, and their addressing."""
        form = self.form
        each = form.page_size if form.addressing == "paged" else 1  # tokens to an entry
        counts = [-(-length // each) for length in lengths]
        first = self._draw.randint(0, 3)  # entries that no sequence owns
        bounds = indptr(counts, form.index_dtype) + first
        entries = torch.arange(first + sum(counts))
        if form.addressing != "contiguous":
            entries = self._with_holes(torch.randperm(len(entries), generator=self._generator))
        owned = entries[first:].split(counts)
        if form.addressing == "paged":
            table = torch.full((len(lengths), max(counts) + self._draw.randint(0, 2)), 2**31 - 1)
            for row, pages in zip(table, owned, strict=True):
                row[: len(pages)] = pages
            addressing = BlockTable(self._ints(table), self._ints(lengths))
        elif form.addressing == "indices":
            addressing = TokenIndices(bounds, self._ints(entries))
        else:
            addressing = Contiguous(bounds)
        slots = [
            (pages[:, None] * each + torch.arange(each)).flatten()[:length]
            for pages, length in zip(owned, lengths, strict=True)
        ]
        return self._fill_cache(form.kv_format, len(entries) * each, slots), addressing

    def _selection(self, kv_format, lengths):
        """A cache, and for each query token picks from it that may repeat."""
        q_len, k = self.batch.q_lens[0], max(*lengths, 1)
        slots = self._draw.choice([k, min(k * len(lengths), 2**14)])
        indices = self._with_holes(self._integers(0, slots, len(lengths), q_len, k))
        if self._draw.random() < 0.5:  # each query token is an entry, with its own length
            indices = indices.flatten(0, 1)
            lengths = [max(length - token, 0) for length in lengths for token in range(q_len)]
        counts = torch.tensor(lengths).view(-1, *[1] * (indices.dim() - 1))
        unread = torch.arange(k) >= counts
        read = indices.masked_fill(unread, -1)
        cache = self._fill_cache(kv_format, slots, read.flatten(0, -2))
        if self.form.ragged:  # the slot behind those that are picked holds NaN
            return cache, TopK(self._ints(indices.masked_fill(unread, slots)), self._ints(lengths))
        return cache, TopK(self._ints(read))

    def _queries(self):
        """q, and the `sm_scale` under which its scores are as the batch says."""
        form, batch = self.form, self.batch
        sm_scale = form.width**-0.5 * self._draw.choice([1, 1, 1.9, -1])
        before, behind = batch.padding
        q = self._normal(before + sum(batch.q_lens) + behind, form.heads, form.width) * batch.spread
        if batch.pattern:  # some rows see it upside down, and some not at all
            signs = self._integers(-1, 2, *q.shape[:2], 1)
            q[..., -_PATTERN_COLUMNS:] = signs * batch.pattern[1] / (_PATTERN_COLUMNS * sm_scale)
        q[:before] = q[len(q) - behind :] = torch.nan
        undone_in_q = self._draw.choice([0, batch.power])
        q = (q * 2.0**-undone_in_q).to(DEVICE, form.q_dtype)
        return q, sm_scale * 2.0 ** (undone_in_q - batch.power)

    def _dense_operands(self):
        form, batch, options = self.form, self.batch, {}
        lengths = batch.lengths
        if form.ragged and form.addressing != "topk":
            bounds = list(itertools.accumulate(batch.q_lens, initial=batch.padding[0]))
            stale = batch.stale if bounds[-1] else 0  # they name real rows, and have real keys
            options["qo_indptr"] = self._ints(bounds + list(range(stale)))
            lengths = lengths + [5] * stale
        if form.shard:
            rank, ranks, block = form.shard
            totals = [n and n * ranks - self._draw.randrange(ranks) for n in lengths]
            lengths = [int((torch.arange(n) // block % ranks == rank).sum()) for n in totals]
            options["shard"] = RoundRobin(rank, ranks, self._ints(totals), block)
        return *self._sequences(lengths), options

    def _sparse_operands(self):
        form, lengths, options = self.form, self.batch.lengths, {}
        if form.extra:
            others = self._draw.sample(lengths, len(lengths))
            others = [self._draw.choice([n, self._draw.randint(0, n)]) for n in others]
            options["extra"] = ExtraCache(*self._selection(form.extra, others))
        return *self._selection(form.kv_format, lengths), options

    def build(self):
        """The case, and the keywords that `decode` takes but its reference does not."""
        form = self.form
        q, sm_scale = self._queries()
        operands = self._sparse_operands if form.addressing == "topk" else self._dense_operands
        cache, addressing, options = operands()
        options |= {"sm_scale": sm_scale, "causal": form.causal}
        if form.sink:  # about as large as the LSE, so that both matter
            options["sink"] = (3 * (self._normal(form.heads) + self.batch.spread)).to(DEVICE)
            options["sink"][self._draw.randrange(form.heads)] *= self._draw.choice([1, math.inf])
        keywords = {
            "return_lse": form.lse,
            "batch_invariant": form.batch_invariant,
            "max_sms": self.batch.max_sms,
        }
        cache_format = format_named(form.kv_format, form.width)
        if form.out:
            shape = *q.shape[:2], cache_format.value_width
            keywords["out"] = q.new_full(shape, torch.nan, dtype=form.out)
        if form.q_pair:
            q = q.split([section.width for section in cache_format.sections], 2)
        case = Case(q, cache, addressing, options)
        return (case, keywords) if form.strides == "dense" else self._scatter(case, keywords)

    def _scatter(self, case, keywords):
        """A cache's strides are compiled into the kernel, so they follow from the form."""
        draw = random.Random(f"strides {self._seed // CALLS_PER_FORM}")

        def move(value, unit=1, dimensions=None):
            if isinstance(value, tuple):
                return tuple(map(move, value))
            if dataclasses.is_dataclass(value):
                fields = {
                    name: move(field) for name, field in vars(value).items() if name != "data"
                }
                if hasattr(value, "data"):  # a cache
                    plain = not hasattr(value, "layout") and not hasattr(value, "scales")
                    whole_pages = getattr(value, "layout", None) == "v4"
                    fields["data"] = move(value.data, 1 if plain else 4, 1 if whole_pages else None)
                return dataclasses.replace(value, **fields)
            if not torch.is_tensor(value):
                return value
            own = random.Random(draw.random())  # however many dimensions it has
            if self.form.strides == "aligned" or own.random() < 0.4:
                unit = 16 // value.itemsize
            return scattered(value, own, unit, dimensions)

        options, keywords = ({k: move(v) for k, v in d.items()} for d in (case.options, keywords))
        return Case(move(case.q), move(case.cache), move(case.addressing), options), keywords
