"""A `decode` call with any mix of features: its description, its tensors, and its check."""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple

import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    ExtraCache,
    Fp8Cache,
    RoundRobin,
    TokenIndices,
    TopK,
    quantize_mxfp4,
)
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.interface import Config
from mla_decode.runtime.registry import KERNELS
from tests.support.cases import (
    DEVICE,
    Case,
    assert_each_row_close,
    indptr,
    ints,
    make_cache,
    scattered,
)

# What each adds to the scores, as a share of its height, at fractions `at` of a sequence.
PATTERNS = {
    "rising": lambda at, peak: at,
    "level": lambda at, peak: torch.ones_like(at),
    "step": lambda at, peak: (at >= at[peak]).float(),
    "peak": lambda at, peak: (at == at[peak]).float(),
}
_PATTERN_COLUMNS = 32  # the last of each key


class Form(NamedTuple):
    """All that a kernel is compiled for."""

    kv_format: str
    width: int
    addressing: str
    page_size: int = 16
    heads: int = 16
    causal: bool = True
    ragged: bool = True  # whether there is a qo_indptr or, under top-k, lengths
    sink: bool = False
    extra: str | None = None  # the second cache's format
    shard: tuple[int, int, int] | None = None  # rank, ranks, block
    batch_invariant: bool = False
    lse: bool = True
    q_dtype: torch.dtype = torch.bfloat16
    q_pair: bool = False
    out: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    strides: str = "dense"  # or "aligned" or "odd", which have gaps
    strides_seed: int = 0
    other_scales: bool = False  # fp8's as a number, MXFP4's padded, and v3.2's no powers of two
    tiling: int | None = None  # among the kernel's exact ones, in place of its default


class Batch(NamedTuple):
    """All that can change without another compilation."""

    lengths: list[int]  # in a shard, the whole sequences have about `ranks` times as many
    q_lens: list[int]  # equal, unless there is a qo_indptr
    padding: tuple[int, int] = 0, 0  # tokens of q before the first sequence's and behind the last's
    stale: int = 0  # sequences behind a fall in qo_indptr
    token_entries: bool = False  # whether top-k indices are (total_q, k), not (batch, q_len, k)
    holes: float = 0  # the share of indices that are -1
    spread: float = 2  # of the scores, in nats
    pattern: tuple[str, int] | None = None  # with its height in nats
    power: int = 0  # of two, by which the cache's values are large
    block_powers: int = 0  # the most by which a block of 32 differs from that, either way
    partitions: int | None = None
    max_sms: int | None = None


class Call:
    def __init__(self, form, batch, seed=0):
        self.form, self.batch = form, batch
        self._draw, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)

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
                rows[sequence, -_PATTERN_COLUMNS:] = PATTERNS[batch.pattern[0]](at, peak)[:, None]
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
        if self.batch.token_entries:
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

    def _build(self):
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
        draw = random.Random(self.form.strides_seed)

        def move(value, unit=1, dimensions=None):
            if isinstance(value, tuple):
                return tuple(map(move, value))
            if dataclasses.is_dataclass(value):
                fields = {
                    name: move(field) for name, field in vars(value).items() if name != "data"
                }
                if hasattr(value, "data"):  # a cache
                    plain = isinstance(value, DenseCache | Fp8Cache)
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

    def _force(self, engine):
        def tiling(problem):
            (kernel,) = (kernel for kernel in KERNELS if kernel.name == engine.name)
            offered = kernel.tilings(problem.shape.kv_format, problem.variant.device)
            configs = [Config(kernel.name, tiling) for tiling in offered]
            configs = [c for c in configs if kernel.takes(problem, c) and kernel.is_exact(c)]
            return configs[self.form.tiling % len(configs)].tiling

        engine.use_defaults()
        if self.form.tiling and engine.name != "torch":
            engine.force(kernel=engine.name, tiling=tiling)
        if self.batch.partitions:
            engine.force(partitions=self.batch.partitions)

    def _score_error(self, engine):
        """Hopper's compute-bound kernel rounds each code times such a scale to fp16, by 2^-11."""
        form, batch = self.form, self.batch
        rounds = engine.name == "hopper" and form.other_scales and form.kv_format.startswith("v3.2")
        # Blocks of unequal sizes leave the scores' spread, but make some keys twice as long.
        terms = (4 if batch.block_powers else 2) * batch.spread
        return rounds * 2.0**-10 * (terms + (batch.pattern[1] if batch.pattern else 0))

    def check(self, engine):
        """Runs it, and compares each row with float64's."""
        case, keywords = self._build()
        self._force(engine)
        result = engine(case, **keywords)
        out, lse = result if self.form.lse else (result, None)
        expected_out, expected_lse = case.expected()
        assert out.dtype == (self.form.out or self.form.q_dtype) and out is keywords.get("out", out)
        score_error = self._score_error(engine)
        assert_each_row_close(out, expected_out, score_error)
        if lse is not None:  # a score's rounding grows with its terms, even where they cancel
            atol = 1e-3 * max(self.batch.spread / 8, 1) + score_error
            torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=atol)
        if self.form.batch_invariant:
            engine.force(partitions=2 if self.batch.partitions == 1 else 1)
            first, again = out.clone(), engine(case, **keywords)
            assert torch.equal(first, again[0] if self.form.lse else again), "the bits have changed"
