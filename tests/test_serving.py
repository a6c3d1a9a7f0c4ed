"""What an engine relies on: compilation, no waiting, concurrency, and merges without races."""

import pytest
import torch
from cases import DEVICE, TASK_FORMATS, assert_exact, ints, make_case, normal

from mla_decode import decode, merge_shards, write_cache
from mla_decode.addressing import unpack_addressing
from mla_decode.formats import unpack_cache


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_opcheck(kv_format):
    case = make_case([20, 3], kv_format, "paged")
    kind, kv, scale = unpack_cache(case.cache)
    kv.view(torch.uint8).clamp_(max=0x40)  # no NaN, which opcheck would take for a mutation
    addressing, extents, table, _ = unpack_addressing(case.addressing)
    options = kind, addressing, None, True, True, False, 0.04, False, None, None
    # The schema test compares inputs with allclose, which has no fp8.
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    tests += ["test_schema"] * (kv_format != "fp8")
    for op, arguments in (
        (torch.ops.mla_decode.decode, (case.q, kv, scale, None, extents, table, *options)),
        (
            torch.ops.mla_decode.write_cache,
            (kv, scale, case.q[0, :2], ints([3, 1]), kind, False, None),
        ),
    ):
        assert set(torch.library.opcheck(op, arguments, test_utils=tests).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_a_decode_step_compiles_whole(kv_format):
    def step(q, cache, pages, tokens, slots, out, sm_scale):
        write_cache(cache, tokens, slots)
        return decode(q, cache, pages, sm_scale=sm_scale, out=out, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for lengths in ([16, 32], [48, 16, 16]):
        case = make_case(lengths, kv_format, "paged")
        slots = case.addressing.table[:, 0] * 16
        tokens = normal(len(lengths), 576).to(DEVICE)
        before, out = case.expected()[0], torch.empty_like(case.q[..., :512])
        sm_scale = case.options["sm_scale"]
        _, lse = compiled(case.q, case.cache, case.addressing, tokens, slots, out, sm_scale)
        assert_exact((out, lse), case)
        assert not torch.equal(before, case.expected()[0])


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu(kernel):
    case = make_case([300, 20], "fp8", "paged")
    slots = ints([-1] * 16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        write_cache(case.cache, case.q[0], slots)
        result = kernel(case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_exact(result, case)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_at_once(kernel, graphs):
    kernel.force(workers=32)  # so that both fit the GPU together
    cases = [make_case([9000, 3000], "fp8", seed=seed) for seed in (1, 2)]
    alone = [kernel(case)[0] for case in cases]
    mismatches = [torch.zeros((), device=DEVICE) for _ in cases]

    def step(at):
        mismatches[at] += kernel(cases[at])[0].ne(alone[at]).sum()

    steps = [lambda at=at: step(at) for at in (0, 1)]
    for at in (0, 1) if graphs else ():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(at)
        steps[at] = graph.replay
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in cases]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # lets both queues fill before either starts
    for _ in range(50):
        for stream, run in zip(streams, steps, strict=True):
            with torch.cuda.stream(stream):
                run()
    torch.cuda.synchronize()
    assert [count.item() for count in mismatches] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("lengths", [[1024] * 4, [30000], [700, 64, 5000, 1] * 9], ids=len)
def test_repeated_calls_give_the_same_bits(kernel, kv_format, lengths):
    case = make_case(lengths, kv_format)
    first = kernel(case)
    assert_exact(first, case)
    mismatches = sum(kernel(case)[0].ne(first[0]).sum() for _ in range(300))
    assert mismatches == 0


def test_merging_ignores_empty_shards_of_either_convention():
    out, lse = normal(3, 2, 512), normal(3, 2)
    junk = torch.full_like(out, torch.nan)
    merged = merge_shards([junk, out, junk], [lse - torch.inf, lse, lse + torch.inf])
    torch.testing.assert_close(merged, (out, lse))
    out, lse = merge_shards(junk[None], lse[None] - torch.inf)
    assert not out.any() and lse.isneginf().all()


def test_merging_refuses_shapes_that_differ():
    with pytest.raises(ValueError, match="lses must have shape"):
        merge_shards([normal(3, 2, 512)], [normal(2, 3)])
    with pytest.raises(ValueError, match="outs is empty"):
        merge_shards([], [])
