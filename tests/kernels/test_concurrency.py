"""What an engine relies on: no waiting, concurrency, fewer SMs, and combining without races."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from mla_decode import decode, write_cache
from tests.support.cases import DEVICE, TASK_FORMATS, assert_exact, ints, make_case, normal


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
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
@pytest.mark.parametrize(("addressing", "partitions"), [("contiguous", 32), ("paged", 100)])
def test_two_streams_at_once(kernel, graphs, kv_format, addressing, partitions):
    """With room on the GPU for both launches, and with room for only a part of the second."""
    kernel.force(partitions=partitions)
    cases = [make_case([9000, 3000], kv_format, addressing, seed=seed) for seed in (1, 2)]
    alone = [kernel(case)[0] for case in cases]
    mismatches = [torch.zeros((), device=DEVICE) for _ in cases]

    def step(at):
        outs = [kernel(cases[at])[0] for _ in range(3)]
        mismatches[at] += sum(out.ne(alone[at]).sum() for out in outs)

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
def test_a_call_sees_all_that_the_kernels_just_before_it_wrote(kernel):
    """A launch may start before they end. In a graph nothing lies between them."""
    case = make_case([3000, 500], "bf16", "paged", width=512)
    slots, tokens = case.addressing.table[:, 0] * 16, 4 * normal(8, 2, 512).to(DEVICE)
    options = {**case.options, "backend": kernel.backend}

    def layers(settle):
        q = case.q
        for layer in tokens:
            write_cache(case.cache, layer, slots)
            for _ in range(2):
                settle()
                q = decode(q, case.cache, case.addressing, **options)
        return q

    expected = layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layers(lambda: None)
    for _ in range(20):
        out.zero_()
        graph.replay()
        assert out.equal(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("lengths", [[1024] * 4, [30000], [700, 64, 5000, 1] * 9], ids=len)
def test_repeated_calls_give_the_same_bits(kernel, kv_format, lengths):
    case = make_case(lengths, kv_format)
    first = kernel(case)
    assert_exact(first, case)
    mismatches = sum(kernel(case)[0].ne(first[0]).sum() for _ in range(300))
    assert mismatches == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("sms", "lengths"), [(64, [4096] * 8), (16, [1000]), (8, [3000])])
@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_a_green_context_with_fewer_sms(kernel, kv_format, sms, lengths):
    if torch.version.hip:
        pytest.skip("green contexts are NVIDIA's")
    case = make_case(lengths, kv_format, "paged", heads=128 if sms == 8 else 16)
    kernel(case)  # the same call has run on the whole GPU
    context = torch.cuda.GreenContext.create(num_sms=sms, device_id=DEVICE.index)
    stream, graph = context.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager = kernel(case)
        with torch.cuda.graph(graph, stream=stream):
            captured = kernel(case)
        graph.replay()
    stream.synchronize()
    assert_exact(eager, case)
    assert_exact(captured, case)


@triton.jit
def _hold_an_sm(flag, seen):
    turns = 0
    while (tl.load(flag, volatile=True) == 0) & (turns < 2**24):  # some seconds
        turns += 1
    tl.store(seen, tl.load(flag, volatile=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_format", "heads"), [("fp8", 16), ("fp8", 128), ("mxfp4", 16)])
def test_a_call_ends_while_a_kernel_on_another_stream_waits_for_it(kernel, kv_format, heads):
    case = make_case([40000], kv_format, "paged", heads=heads)
    alone, flag, seen = kernel(case)[0], ints([1]), ints([0])
    waiting, decoding = torch.cuda.Stream(), torch.cuda.Stream()
    for is_trial in (False, *[True] * 5):  # loading a kernel or allocating could wait for the GPU
        flag.fill_(not is_trial)
        torch.cuda.synchronize()
        with torch.cuda.stream(waiting):
            _hold_an_sm[(1,)](flag, seen, num_warps=16)
        with torch.cuda.stream(decoding):
            out = kernel(case)[0]
            flag.fill_(1)
        torch.cuda.synchronize()
        assert seen.item() == 1 and out.equal(alone)
        del out


@pytest.mark.gpu
def test_a_call_from_a_new_thread(kernel):
    case = make_case([300, 20], "fp8", "paged")
    options = {**case.options, "backend": kernel.backend}
    call = functools.partial(decode, case.q, case.cache, case.addressing, **options)
    expected = call()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result().equal(expected)
