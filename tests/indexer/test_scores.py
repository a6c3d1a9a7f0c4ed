"""The indexer's scores against float64: in PyTorch, in the interpreter and as AMD's code."""

import random

import pytest
import torch

from mla_decode import BlockTable, indexer
from mla_decode.indexer import scoring
from mla_decode.kernels.indexer import pytorch
from tests.indexer.cases import (
    ON_EMULATOR,
    ScoreCase,
    assert_right,
    assert_scores_close,
    dtype_named,
    flat_case,
    paged_case,
)
from tests.support.cases import DEVICE, ints, normal


@pytest.fixture(params=["torch", "triton", ON_EMULATOR])
def backend(request):
    scoring._prepare.cache_clear()
    return "torch" if request.param == "torch" else "triton"


@pytest.mark.emulated
def test_pages_and_spans_as_amds_code():
    assert_right(paged_case([130, 0, 5], heads=32, q_len=2), backend="triton")
    assert_right(flat_case([(3, 70), (66, 130)], q="bf16"), backend="triton")


def test_a_score_worked_by_hand(backend):
    page = torch.zeros(2 * 132, dtype=torch.uint8)
    codes = torch.tensor([[1.0, 2.0], [-4.0, 0.5]]).to(dtype_named("fp8")).view(torch.uint8)
    page[:256].view(2, 128)[:, :2] = codes
    page[256:].view(torch.float32)[:] = torch.tensor([0.5, 3.0])
    q = torch.zeros(1, 2, 128)
    q[0, :, :2] = torch.tensor([[1.0, 1.0], [-1.0, 2.0]])
    q, weights = q.to(dtype_named("fp8")).to(DEVICE), torch.tensor([[2.0, -1.0]], device=DEVICE)
    cache, pages = indexer.IndexCache(page.view(1, 2, 132).to(DEVICE)), ints([[0, 0]])
    case = ScoreCase(q, weights, cache, BlockTable(pages, ints([3])))
    expected = [[0.5 * (2 * 3 - 3), 3 * (0 - 5), 1.5, -torch.inf]]
    assert indexer.scores(*case, backend=backend).tolist() == expected
    assert indexer.reference_scores(*case).tolist() == expected


@pytest.mark.parametrize(
    ("keys", "q", "heads", "q_len", "page_size"),
    [
        ("fp8", "fp8", 64, 1, 64),
        ("fp8", "fp8", 32, 3, 256),
        ("fp8", "bf16", 5, 11, 16),
        ("fp8", "fp16", 16, 2, 1),
        ("bf16", "bf16", 130, 1, 64),
        ("fp16", "fp16", 1, 2, 48),
    ],
)
def test_pages(backend, keys, q, heads, q_len, page_size):
    case = paged_case([330, 0, 64, 2], keys, q=q, heads=heads, q_len=q_len, page_size=page_size)
    assert_right(case, backend=backend)


@pytest.mark.parametrize(("heads", "q_len"), [(64, 1), (20, 2), (64, 4), (32, 7)])
def test_hoppers_order_of_heads_and_tokens(pretend, heads, q_len):
    if DEVICE.type == "cpu":
        pretend("sm_90")
    scoring._prepare.cache_clear()
    assert_right(paged_case([70, 9], heads=heads, q_len=q_len), backend="triton")


@pytest.mark.parametrize(("keys", "page_size"), [("fp8", None), ("bf16", None), ("fp8", 64)])
def test_spans(backend, keys, page_size):
    spans = [(3, 70), (3, 71), (9, 9), (130, 200), (50, 20), (0, 1), (191, 193), (64, 128), (5, 6)]
    assert_right(flat_case(spans, keys, page_size=page_size), backend=backend)


def test_one_sequence_whose_tokens_have_lengths_in_any_order(backend):
    case = paged_case([700], q_len=4)
    pages = BlockTable(case.addressing.table, ints([[0], [700], [65], [3]]).T)
    assert_right(case.replace(addressing=pages), backend=backend)


@pytest.mark.slow
def test_more_sequences_than_one_group():
    lengths = [0] * 131  # tiles take long in the interpreter
    lengths[0], lengths[77], lengths[128], lengths[130] = 5, 200, 70, 1
    assert_right(paged_case(lengths, heads=2), backend="triton")


def test_a_long_sequence_gets_most_programs(monkeypatch, pretend):
    if DEVICE.type != "cpu":
        pytest.skip("this watches the interpreter")
    pretend("cpu", sms=10)
    scoring._prepare.cache_clear()
    from mla_decode.kernels.indexer import kernel

    items, find_turn = [], kernel._find_turn

    def watch(*arguments):
        item, turn, turns = find_turn(*arguments)
        items.extend([int(item.handle.data.item())] * bool(turns.handle.data.item()))
        return item, turn, turns

    monkeypatch.setattr(kernel, "_find_turn", watch)
    assert_right(paged_case([10, 1000, 0, 64], heads=1), backend="triton")
    scoring._prepare.cache_clear()
    assert items.count(1) >= 14 and set(items) == {0, 1, 2, 3}


def test_a_bf16_q_beyond_the_range_of_fp16(backend):
    case = paged_case([70], q="bf16")
    gains = 10.0 ** torch.linspace(-20, 20, 16, device=DEVICE)
    q = (case.q * gains[:, None]).bfloat16()
    assert_right(case.replace(q=q, weights=case.weights / gains), backend=backend)


def test_every_code_has_its_value_and_nan_reaches_only_its_own_score(backend):
    codes = torch.zeros(256, 128, dtype=torch.uint8, device=DEVICE)
    codes[range(256), [code % 127 for code in range(256)]] = ints(range(256), torch.uint8)
    cache = indexer.IndexCache(codes, torch.ones(256, device=DEVICE))
    signs = torch.tensor([[1.0, -1.0]], device=DEVICE)  # max(0, x) - max(0, -x) is x
    q, spans = signs[..., None].repeat(1, 1, 128), indexer.Spans(ints([0]), ints([256]))
    found = indexer.scores(q.to(dtype_named("fp8")), signs, cache, spans, backend=backend)
    expected = ints(range(256), torch.uint8).view(dtype_named("fp8")).float()
    torch.testing.assert_close(found[0], expected, rtol=0, atol=0, equal_nan=True)


def _spaced(tensor, gap):
    """A copy with `gap` elements before each entry of its first axis."""
    size = tensor[0].numel()
    memory = torch.full((len(tensor), (gap + size) * tensor.itemsize), 0xFF, dtype=torch.uint8)
    return memory.to(DEVICE).view(tensor.dtype)[:, gap:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(("keys", "gap"), [("fp8", 4), ("bf16", 1)])
def test_strided_operands_and_a_narrow_out(backend, keys, gap):
    case = paged_case([100, 37], keys, q_len=2, page_size=16)
    pages = BlockTable(_spaced(case.addressing.table.long(), 3), case.addressing.lengths.long())
    cache = indexer.IndexCache(_spaced(case.cache.data, gap)[:, :, None])
    odd = ScoreCase(_spaced(case.q, 1), _spaced(case.weights.bfloat16(), 1), cache, pages)
    frame = torch.full((6, 80), 7.0, device=DEVICE)
    out = indexer.scores(*odd, out=frame[1:5, 3:73], backend=backend)
    assert_scores_close(out, indexer.reference_scores(*odd)[:, :70])
    out.fill_(7)
    assert frame.eq(7).all()


def test_wild_indices_stay_inside_their_buffers(backend):
    """The emulator fails on any access outside a tensor."""
    case = paged_case([128, 128, 128], page_size=64)
    table, expected = case.addressing.table.long()[:, :2], indexer.reference_scores(*case)[:, :128]
    table[0, 0], table[1, 1] = -1, 2**32 + 1
    expected[0, :64] = expected[1, 64:] = expected[2] = -torch.inf
    pages = BlockTable(table, ints([2**40, 2**31, -(2**40)], torch.int64))
    assert_scores_close(indexer.scores(*case.replace(addressing=pages), backend=backend), expected)

    case = flat_case([(0, 99), (50, 99), (0, 0)])
    case.cache.data.view(torch.uint8)[99], case.cache.scales[99] = 0, 1
    clamped = case.replace(addressing=indexer.Spans(ints([0, 50, 100]), ints([99, 100, 0])))
    spans = indexer.Spans(ints([-(2**31), 50, 2**31 - 1]), ints([99, 2**31 - 1, -(2**31)]))
    found = indexer.scores(*case.replace(addressing=spans), backend=backend)
    assert_scores_close(found, indexer.reference_scores(*clamped))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_page_just_past_the_cache_is_absent(backend):
    case = paged_case([128], page_size=64)
    table, expected = case.addressing.table, indexer.reference_scores(*case)
    table[0, 1], expected[0, 64:] = len(case.cache.data), -torch.inf
    doubled = torch.cat([case.cache.data] * 2)  # so that a stray read would find keys
    cache = indexer.IndexCache(doubled[: len(case.cache.data)], layout="rows")
    assert_scores_close(indexer.scores(*case.replace(cache=cache), backend=backend), expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_nothing_to_score(backend):
    q, weights, cache, pages = paged_case([5, 5])
    no_rows = BlockTable(pages.table[:0], pages.lengths[:0])
    assert indexer.scores(q[:0], weights[:0], cache, no_rows, backend=backend).shape == (0, 128)
    no_columns = BlockTable(pages.table[:, :0], pages.lengths)
    assert indexer.scores(q, weights, cache, no_columns, backend=backend).shape == (2, 0)
    no_pages = indexer.IndexCache(cache.data[:0])
    assert indexer.scores(q, weights, no_pages, pages, backend=backend).isneginf().all()


def test_pytorch_takes_a_bounded_block_at_a_time(monkeypatch):
    monkeypatch.setattr(pytorch, "_KEYS_AT_ONCE", 50)
    monkeypatch.setattr(pytorch, "_HEADS_AT_ONCE", 32)
    assert_right(paged_case([170, 60], q_len=5), backend="torch")
    assert_right(flat_case([(3, 170), (60, 61), (100, 160)]), backend="torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("seed", range(4))
def test_random_calls(backend, seed):
    draw = random.Random(seed)
    keys = draw.choice(["fp8", "fp8", "bf16"])
    options = {"heads": draw.randint(1, 70), "seed": seed}
    options["q"] = draw.choice(["fp8", "bf16", "fp16"]) if keys == "fp8" else None
    if seed % 3:
        lengths = [int(500 * draw.random() ** 3) + 1 for _ in range(draw.randint(1, 5))]
        options |= {"q_len": draw.randint(1, 9), "page_size": draw.choice([1, 3, 32, 64, 100, 128])}
        case = paged_case(lengths, keys, **options)
    else:
        spans = [sorted(draw.sample(range(400), 2)) for _ in range(draw.randint(1, 20))]
        case = flat_case(spans, keys, page_size=draw.choice([None, 5, 64]), **options)
    assert_right(case, backend=backend, check_indices=True)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_long_and_short_sequences_in_a_graph(arch, pretend):
    if arch and torch.version.cuda:
        pretend(arch, 108)  # its way of widening fp8 works on later GPUs too
    scoring._prepare.cache_clear()
    case = paged_case([70_000, 3, 0, 900] * 3, heads=64, q_len=4)
    lengths = case.addressing.lengths.clone()
    case.addressing.lengths.zero_()
    indexer.warmup(*case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = indexer.scores(*case)
    case.addressing.lengths.copy_(lengths)
    case.weights.copy_(normal(*case.weights.shape, seed=9))
    graph.replay()
    scoring._prepare.cache_clear()
    assert_scores_close(found, indexer.reference_scores(*case))
