"""The patterns in which FlashMLA's tests, vLLM 0.33 and SGLang 0.5 call it. No engine runs here."""

import pytest
import torch

from mla_decode import flash_mla
from mla_decode.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata
from tests.support.cases import DEVICE, ints, normal
from tests.support.flash_calls import assert_flash_exact, dense_call, sparse_call


class GraphBuffers:
    """Both engines keep the schedule in place, sized for all SMs and the largest batch."""

    def __init__(self):
        self.schedule = torch.full((132, 8), -1, dtype=torch.int32, device=DEVICE)
        self.splits = torch.full((257,), -1, dtype=torch.int32, device=DEVICE)

    def keep(self, planned, batch):
        schedule, splits = planned
        assert type(planned) is tuple and schedule.dtype == splits.dtype == torch.int32
        assert splits.size(0) == batch + 1
        return (
            self.schedule[: schedule.size(0)].copy_(schedule),
            self.splits[: batch + 1].copy_(splits),
        )


def _with_gaps(tensor):
    larger = tensor.new_zeros([size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 128])
    return larger[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


def test_deepseek_passes_everything_by_position_and_with_gaps():
    case, given = sparse_call("v4", "v4")
    metadata, splits = get_mla_metadata()
    assert isinstance(metadata, FlashMLASchedMeta) and splits is None
    result = flash_mla_with_kvcache(
        _with_gaps(given["q"]), given["k_cache"].view(torch.float8_e4m3fn), None, None, 512,
        metadata, splits, 512**-0.5, False, True, _with_gaps(given["indices"]), given["attn_sink"],
        given["extra_k_cache"].view(torch.int8), _with_gaps(given["extra_indices_in_kvcache"]),
        given["topk_length"], given["extra_topk_length"],
    )  # fmt: skip
    assert_flash_exact(result, case)


@pytest.mark.parametrize("compiled", [False, True])
def test_vllm_dense_asks_for_batch_invariance_with_a_schedule(compiled, submitted):
    case, arguments = dense_call()
    metadata, _ = get_mla_metadata(arguments["cache_seqlens"], 32, 1, is_fp8_kvcache=False)
    arguments |= {"tile_scheduler_metadata": metadata, "is_fp8_kvcache": False}
    call = flash_mla_with_kvcache
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, dynamic=True, backend="eager")
    assert_flash_exact(call(**arguments), case)
    metadata.tile_scheduler_metadata = ints([[0, 0, 2, 1, 0, 0, 0, 0]])
    metadata.num_splits = ints([0] * 4)
    assert_flash_exact(call(**arguments), case)
    assert [options.batch_invariant for _, options in submitted] == [False, True]


def test_vllm_dense_fp8(submitted):
    case, arguments = dense_call(kv_format="fp8")
    lengths = arguments["cache_seqlens"]
    metadata, _ = get_mla_metadata(lengths, 32, 1, is_fp8_kvcache=True)
    planned = flash_mla.get_mla_metadata_dense_fp8(lengths, 32, 1)
    metadata.tile_scheduler_metadata, metadata.num_splits = GraphBuffers().keep(planned, 3)
    arguments["tile_scheduler_metadata"] = metadata.tile_scheduler_metadata
    result = flash_mla.flash_mla_with_kvcache_fp8(**arguments, num_splits=metadata.num_splits)
    assert_flash_exact(result, case)
    assert not submitted[0][1].batch_invariant


@pytest.mark.parametrize("with_sink", [False, True])
def test_vllm_v32_sends_all_tokens_as_one_entry_with_dummy_pages(with_sink):
    case, arguments = sparse_call(batch=1, q_len=5)
    if with_sink:
        arguments["attn_sink"] = case.options["sink"] = normal(16).to(DEVICE) + 8
    dummies = {"block_table": ints([[2**30]]), "cache_seqlens": ints([163840])}
    assert_flash_exact(flash_mla_with_kvcache(**arguments | dummies, is_fp8_kvcache=True), case)


@pytest.mark.parametrize(
    ("layout", "extra_layout"), [("v4", None), ("v4", "v4"), ("v4.1-fp8", "v4.1-fp4")]
)
def test_vllm_v4_decodes_into_the_first_rows_of_its_output(layout, extra_layout):
    case, arguments = sparse_call(layout, extra_layout, q_len=1)
    output = torch.ones(5, 16, 512, dtype=torch.bfloat16, device=DEVICE)
    rows = output[:3].unsqueeze(1)
    out, lse = flash_mla_with_kvcache(**arguments, is_fp8_kvcache=True, out=rows)
    assert out is rows and (output[3:] == 1).all()
    assert_flash_exact((output[:3, None], lse), case)


def _as_sglang_forwards(arguments, schedule, splits, **options):
    """Its wrapper puts the tensors on a new object, and names every argument."""
    unused = dict.fromkeys(["indices", "attn_sink", "kv_format", "descale_q", "descale_k"])
    metadata = FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=splits)
    passed = unused | arguments | options | {"tile_scheduler_metadata": metadata}
    return flash_mla_with_kvcache(**passed, use_legacy=True)


@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
@pytest.mark.parametrize("through_wrapper", [True, False])
def test_sglang_dense(kv_format, through_wrapper, submitted):
    buffers, fp8 = GraphBuffers(), kv_format == "fp8"
    for lengths, q_len in ([70, 1, 130], 1), ([9], 4):
        case, arguments = dense_call(lengths, kv_format, q_len)
        sizes = arguments["cache_seqlens"], 16 * q_len, 1
        if through_wrapper:
            planned = flash_mla.get_mla_decoding_metadata(*sizes, None, fp8, None, use_legacy=True)
            kept = buffers.keep(planned, len(lengths))
            result = _as_sglang_forwards(arguments, *kept, is_fp8_kvcache=fp8)
        else:
            planned = get_mla_metadata(*sizes, is_fp8_kvcache=fp8)
            arguments["tile_scheduler_metadata"], splits = buffers.keep(planned, len(lengths))
            result = flash_mla_with_kvcache(**arguments, num_splits=splits)
        assert_flash_exact(result, case)
    assert not any(options.batch_invariant for _, options in submitted)


@pytest.mark.parametrize(("layout", "name"), [("v3.2", "V32"), ("v3.2-no-rope", "V32_NO_ROPE")])
def test_sglang_sparse_copies_a_small_plan_over_its_largest(layout, name):
    def plan(batch):
        return get_mla_metadata(
            cache_seqlens=ints([1] * batch), num_q_tokens_per_head_k=16, num_heads_k=1,
            num_heads_q=16, is_fp8_kvcache=True, topk=70,
        )  # fmt: skip

    case, arguments = sparse_call(layout, q_len=1)
    (schedule, splits), step = plan(256), plan(3)
    assert schedule.shape == step[0].shape
    arguments |= {
        "k_cache": arguments["k_cache"].view(torch.float8_e4m3fn),
        "block_table": ints([[]] * 3),
        "cache_seqlens": ints([1] * 3),
    }
    kept = schedule.copy_(step[0]), splits[:4].copy_(step[1])
    result = _as_sglang_forwards(arguments, *kept, is_fp8_kvcache=True, kv_format=name)
    assert_flash_exact(result, case)


@pytest.mark.parametrize(
    ("layout", "extra_layout", "use_legacy"),
    [("v4", "v4", True), ("v4.1-fp8", "v4.1-fp8", False), ("v4.1-fp8", "v4.1-fp4", False)],
)
def test_sglang_v4_plans_for_itself(layout, extra_layout, use_legacy):
    case, arguments = sparse_call(layout, extra_layout, q_len=1)
    metadata = arguments["tile_scheduler_metadata"] = get_mla_metadata()[0]
    assert metadata.tile_scheduler_metadata is None
    metadata.tile_scheduler_metadata, metadata.num_splits = ints([[7] * 8] * 132), ints([7] * 4)
    result = flash_mla_with_kvcache(**arguments, is_fp8_kvcache=True, use_legacy=use_legacy)
    assert_flash_exact(result, case)


def test_sglang_pages_of_v41_with_their_scales_at_the_end_are_refused():
    """Only `use_legacy` tells them apart: the shapes and strides are those that we read."""
    _, arguments = sparse_call("v4.1-fp8", "v4.1-fp4", q_len=1)
    with pytest.raises(ValueError, match=r"use_legacy=True says .* SGLANG_DSV4_KV_LAYOUT"):
        flash_mla_with_kvcache(**arguments, is_fp8_kvcache=True, use_legacy=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense fp8", "v4"])
def test_a_captured_step_follows_its_inputs(kind):
    sparse, buffers = kind == "v4", GraphBuffers()
    case, arguments = sparse_call("v4", "v4", q_len=1) if sparse else dense_call(kv_format="fp8")
    lengths = arguments["topk_length" if sparse else "cache_seqlens"]

    def step():
        schedule, splits = buffers.keep(get_mla_metadata(lengths, 32, 1), 3)
        return _as_sglang_forwards(arguments, schedule, splits, is_fp8_kvcache=True)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    lengths.copy_(ints([41, 0, 2]))
    if not sparse:
        arguments["descale_q"] *= 0.5
        case.options["sm_scale"] *= 0.5
    graph.replay()
    assert_flash_exact(result, case)
