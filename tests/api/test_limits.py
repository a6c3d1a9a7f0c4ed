"""Each limit of a call takes the last value within it, and refuses the first beyond."""

import pytest
import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    ExtraCache,
    Mxfp4Cache,
    RoundRobin,
    TokenIndices,
    TopK,
    decode,
    warmup,
)
from tests.support.cases import DEVICE, ints

Q = torch.zeros(2, 2, 576, dtype=torch.bfloat16, device=DEVICE)
KV = Q.new_zeros(4, 2, 576)  # 8 slots
BYTES = torch.zeros(8, 288, dtype=torch.uint8, device=DEVICE)
SPANS, PICKS = ints([0, 4, 8]), TopK(ints([[0, 1, 2]] * 2))
CALL = {"q": Q, "cache": DenseCache(KV), "addressing": Contiguous(SPANS), "sm_scale": 1.0}


def _unread(*shape):
    """Indices whose rows all share their memory, which a CPU never maps."""
    return ints([]).new_empty(shape[-1]).expand(shape)


def _out(strides):
    return Q.new_empty_strided((2, 2, 512), (*strides, 1))


def _out_behind_q(gap):
    memory = Q.new_zeros(2 * Q.numel())
    out = memory[Q.numel() + gap :][:2048]
    return {"q": memory[: Q.numel()].view_as(Q), "out": out.view(2, 2, 512)}


def _out_before_q(gap):
    memory = Q.new_zeros(2 * Q.numel())
    return {"q": memory[2048 + gap :][: Q.numel()].view_as(Q), "out": memory[:2048].view(2, 2, 512)}


# The arguments for a value, the last value that is taken, the step beyond it, and the message.
SIZES = {
    "slots": (lambda n: {"cache": DenseCache(KV[0, :1].expand(n, 576))}, 2**30, 1, "over the"),
    "rows": (lambda n: {"q": Q[:, :1].expand(2, n, 576)}, 2**29, 1, "rows, over the limit"),
    "k": (lambda n: {"addressing": TopK(_unread(2, n))}, 2**28, 1, "has k = "),
    "indices": (lambda n: {"addressing": TokenIndices(SPANS, _unread(n))}, 2**30, 1, "spans"),
    "pages": (lambda n: {"addressing": BlockTable(_unread(2, n), SPANS[1:])}, 2**29, 1, "spans"),
    "longest": (lambda n: {"addressing": Contiguous(SPANS, n)}, 4, 1, "equal_length is 5"),
    "shortest": (lambda n: {"addressing": Contiguous(SPANS, n)}, 0, -1, "equal_length is -1"),
    "last rank": (lambda n: {"shard": RoundRobin(n, 4, SPANS[1:])}, 3, 1, "rank 4 of 4"),
    "first rank": (lambda n: {"shard": RoundRobin(n, 4, SPANS[1:])}, 0, -1, "rank -1 of 4"),
    "large block": (lambda n: {"shard": RoundRobin(0, 4, SPANS[1:], n)}, 2**28, 1, "blocks of"),
    "small block": (lambda n: {"shard": RoundRobin(0, 4, SPANS[1:], n)}, 1, -1, "blocks of 0"),
    "max_sms": (lambda n: {"max_sms": n}, 1, -1, "max_sms must be at least 1"),
    "out's heads": (lambda n: {"out": _out((1024, n))}, 512, -1, "rows overlap"),
    "out's tokens": (lambda n: {"out": _out((n, 520))}, 1032, -1, "rows overlap"),
    "scales": (lambda n: {"cache": Mxfp4Cache(BYTES, BYTES[:n, :18])}, 8, -1, "too few"),
}


@pytest.mark.parametrize("name", SIZES)
def test_sizes(name):
    """`warmup` checks what `decode` does, and reads nothing."""
    arguments, last, step, message = SIZES[name]
    assert warmup(**CALL | arguments(last), backend="torch") == ("torch",)
    with pytest.raises(ValueError, match=message):
        warmup(**CALL | arguments(last + step), backend="torch")


def _paged(page=0, length=3):
    """The second page of the second sequence is read from a length of 3."""
    return {"addressing": BlockTable(ints([[0, 1], [2, page]]), ints([4, length]))}


def _indexed(slot=0, start=1, stop=3):
    """The indices at both ends are read only if the sequences reach them."""
    return {"addressing": TokenIndices(ints([start, 2, stop]), ints([8, 0, slot, 8]))}


def _picked(slot=0, length=2, behind=8):
    return TopK(ints([[0, 1, 2], [3, slot, behind]]), ints([3, length]))


def _with_extra(picks):
    return {"addressing": PICKS, "extra": ExtraCache(DenseCache(KV[:3]), picks)}


VALUES = {
    "out behind q": (_out_behind_q, 0, -1, "share memory with q"),
    "out before q": (_out_before_q, 0, -1, "share memory with q"),
    "first slot": (lambda n: {"addressing": Contiguous(ints([n, 4, 8]))}, 0, -1, r"\[0\] is -1"),
    "last slot": (lambda n: {"addressing": Contiguous(ints([0, 4, n]))}, 8, 1, r"\[2\] is 9"),
    "falling": (lambda n: {"addressing": Contiguous(ints([0, 4, n]))}, 4, -1, "less than"),
    "last query": (lambda n: {"qo_indptr": ints([0, 1, n])}, 2, 1, r"qo_indptr\[2\] is 3"),
    "first page": (_paged, 0, -1, r"table\[1, 1\] is -1"),
    "last page": (_paged, 3, 1, r"table\[1, 1\] is 4"),
    "unread page": (lambda n: _paged(4, n), 2, 1, r"table\[1, 1\] is 4"),
    "paged length": (lambda n: _paged(3, n), 4, 1, r"lengths\[1\] is 5"),
    "last index": (_indexed, 7, 1, r"kv_indices\[2\] is 8"),
    "index before": (lambda n: _indexed(start=n), 1, -1, r"kv_indices\[0\] is 8"),
    "index behind": (lambda n: _indexed(stop=n), 3, 1, r"kv_indices\[3\] is 8"),
    "last pick": (lambda n: {"addressing": _picked(n)}, 7, 1, r"indices\[1, 1\] is 8"),
    "unread pick": (lambda n: {"addressing": _picked(0, n)}, 2, 1, r"indices\[1, 2\] is 8"),
    "picks": (lambda n: {"addressing": _picked(0, n, 0)}, 3, 1, r"lengths\[1\] is 4"),
    "extra pick": (lambda n: _with_extra(_picked(n)), 5, 1, r"extra top-k indices\[1, 1\] is 6"),
}


@pytest.mark.parametrize("name", VALUES)
def test_addresses_and_index_values(name):
    arguments, last, step, message = VALUES[name]
    assert not decode(**CALL | arguments(last), check_indices=True, backend="torch").any()
    with pytest.raises(ValueError, match=message):
        decode(**CALL | arguments(last + step), check_indices=True, backend="torch")
