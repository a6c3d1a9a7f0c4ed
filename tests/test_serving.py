"""What an engine relies on: no waiting, concurrency, fewer SMs, and combining without races."""

import pytest
import torch
from cases import DEVICE, TASK_FORMATS, assert_exact, ints, make_case

from mla_decode import write_cache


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
    kernel.force(partitions=32)  # so that both fit the GPU together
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


@pytest.mark.parametrize("max_sms", [1, 3])
def test_a_cap_on_the_sms(kernel, max_sms):
    case = make_case([700, 30], "fp8", "paged", heads=40)
    assert_exact(kernel(case, max_sms=max_sms), case)


@pytest.mark.gpu
@pytest.mark.parametrize(("sms", "lengths"), [(64, [4096] * 8), (16, [1000]), (8, [3000])])
def test_a_green_context_with_fewer_sms(kernel, sms, lengths):
    if torch.version.hip:
        pytest.skip("green contexts are NVIDIA's")
    case = make_case(lengths, "fp8", "paged", heads=128 if sms == 8 else 16)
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
