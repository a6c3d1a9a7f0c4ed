"""Our sparse backend on the mocked model runner of SGLang's test kit, against float64.

The kit's own tolerance would pass a wrong selection, so the inputs and the reference are ours.
"""

import collections
import inspect
import logging
import pkgutil
import random
import sys
import types
from unittest import mock

import pytest
import torch
from common import DEVICE, NAME, decodes, relative_error
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.layer_boundary.adapters.attention import AttentionInputs, get_attn_tp_context
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v2
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_parallel, override_platform
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention as kit
from sglang.test.kits.attention_unittest.attention_methods.dense_attention import (
    _make_forward_batch,
)

import mla_decode
from mla_decode import deep_gemm, indexer
from mla_decode.integrations import announce
from mla_decode.integrations.sglang import hooks, scores, sparse

HEADS, PAGE, CONTEXT, TOP_K, INDEX_HEADS = 4, 64, 256, 128, 32
LIMIT = 5e-3  # against float64 on what the cache holds
HOOKED = [*hooks._ATTENTION, *scores.REPLACEMENTS]
STEPS = {  # the mode, each request's cached tokens, and its new ones
    "decode": (ForwardMode.DECODE, (0, 127, 200), ()),
    "verify": (ForwardMode.TARGET_VERIFY, (5, 126, 190), (3, 3, 3)),
    "draft-extend": (ForwardMode.DRAFT_EXTEND_V2, (5, 126, 190), (3, 3, 3)),
    "prefill": (ForwardMode.EXTEND, (0, 120, 192), (4, 12, 1)),
}
steps = pytest.mark.parametrize("step", STEPS)
caches = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


@pytest.fixture(autouse=True)
def fresh_worker(monkeypatch):
    """Hooks last for a worker's life. Here they last for one test."""
    originals = {pkgutil.resolve_name(target) for target in HOOKED}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("sglang.", "mla_decode.integrations.")):
            for original in originals:
                if vars(module).get(original.__name__) is original:
                    monkeypatch.setattr(module, original.__name__, original)
    monkeypatch.setattr(HookRegistry, "_hooks", collections.defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    hooks._replace.cache_clear()

    monkeypatch.setenv("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "0")  # no dense prefill
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")  # which is CUDA C++
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")  # no DeepGEMM
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        as_if_on_a_gpu = mock.patch.object(torch.Tensor, "is_cuda", True)  # which this one asserts
        expand = as_if_on_a_gpu(dsa_backend.seqlens_expand_triton)
        monkeypatch.setattr(dsa_backend, "seqlens_expand_triton", expand)
        for module in deepseek_v2, dsa_indexer:  # on a CPU, SGLang's RoPE needs vLLM
            monkeypatch.setattr(module, "get_rope_wrapper", lambda *_, **__: NoRotation())


class NoRotation(torch.nn.Module):
    def forward(self, positions, q, k):
        return q, k


class Worker:
    """One layer's backend and pools, and a batch whose requests hold shuffled pages."""

    def __init__(self, step="decode", fp8=False, prefill=NAME, decode=NAME):
        self.mode, prefixes, self.new = STEPS[step]
        config = kit.TinyDSAModelConfig(
            num_heads=HEADS,
            head_dim=576,
            hidden_size=64,
            context_len=CONTEXT,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            kv_lora_rank=512,
            index_topk=TOP_K,
        )
        config.hf_config.index_n_heads = INDEX_HEADS
        self.runner = kit.DSAMockModelRunner(
            case=self.case_of(prefixes),
            model_config=config,
            dtype=torch.bfloat16,
            device=DEVICE,
            max_context_len=CONTEXT,
            head_dim=576,
            dsa_prefill_backend=prefill,
            dsa_decode_backend=decode,
            fp8_kv_cache=fp8,
        )
        self.pool = self.runner.token_to_kv_pool
        self.layer = kit.RadixAttention(HEADS, 576, 0.1, num_kv_heads=1, layer_id=0, v_head_dim=512)
        self.backend = ATTENTION_BACKENDS["dsa"](self.runner)
        self.draw = random.Random(0)
        torch.manual_seed(0)
        self.schedule(prefixes)

    def case_of(self, prefixes):
        return kit.DSAAttentionCase("", "dsa", self.mode, HEADS, 1, PAGE, prefixes, self.new)

    def schedule(self, prefixes):
        """Make a batch, and cache its prefixes. `seen` lists the slots that each row may select."""
        case, per_request = self.case_of(prefixes), CONTEXT // PAGE
        pages = self.draw.sample(range(1, 1 + 3 * per_request), 3 * per_request)

        def slot(request, position):
            return pages[request * per_request + position // PAGE] * PAGE + position % PAGE

        self.batch = _make_forward_batch(
            case, self.runner, max_context_len=CONTEXT, device=DEVICE, loc_fn=slot
        )
        if self.mode.is_target_verify():  # whose lengths leave out the drafts
            self.batch.seq_lens -= self.new[0]
            self.batch.seq_lens_cpu = self.batch.seq_lens.cpu()
        self.seen = [
            [slot(request, position) for position in range(prefix + new + 1)]
            for request, prefix in enumerate(prefixes)
            for new in range(case.input_lens[request])
        ]
        cached = [slot(r, position) for r, n in enumerate(prefixes) for position in range(n)]
        # SGLang's quantizer is slow in the interpreter, so it writes only the new tokens.
        keys, rows = normal(len(cached), 576), self.pool.get_key_buffer(0)[:, 0]
        packed = self.pool.dsa_kv_cache_store_fp8
        keys = mla_decode.quantize_packed(keys, "v3.2").data if packed else keys.to(rows.dtype)
        rows.view(torch.uint8)[cached] = keys.view(torch.uint8)

    def select(self):
        """As SGLang's fused top-k: slots in no order, and then -1."""
        rows = [self.draw.sample(slots, min(len(slots), TOP_K)) for slots in self.seen]
        rows = [row + [-1] * (TOP_K - len(row)) for row in rows]
        return torch.tensor(rows, dtype=torch.int32, device=DEVICE)

    def keys(self):
        """The cache in float64, unpacked here by hand."""
        rows = self.pool.get_key_buffer(0)[:, 0]
        if rows.shape[1] == 576:
            return rows.double()
        codes, scales, rope = rows.view(torch.uint8).split((512, 16, 128), dim=1)
        scales = scales.view(torch.float32).repeat_interleave(128, dim=1)
        latent = codes.view(torch.float8_e4m3fn).double() * scales
        return torch.cat([latent, rope.view(torch.bfloat16).double()], dim=1)

    def attend(self, q, selected, scale):
        keys = self.keys()
        rows = [keys[slots[slots >= 0]] for slots in selected]
        return torch.stack(
            [
                (x.double() @ k.T * scale).softmax(1) @ k[:, :512]
                for x, k in zip(q, rows, strict=True)
            ]
        )

    def check_step(self, backend=None, selected=None, given=None):
        """Run the layer on metadata that is ready. It gets `given`, which stands for `selected`."""
        selected = self.select() if selected is None else selected
        q, k = normal(len(selected), HEADS, 576), normal(len(selected), 1, 576)
        (q_latent, q_rope), (k_latent, k_rope) = (x.split((512, 64), dim=2) for x in (q, k))
        given = selected if given is None else given
        with forward_context(ForwardContext(attn_backend=backend or self.backend)):
            options = dict(q_rope=q_rope, k_rope=k_rope, topk_indices=given)
            out = self.layer(q_latent, k_latent, k_latent, self.batch, **options)

        assert relative_error(self.keys()[self.batch.out_cache_loc], k[:, 0]) < 0.1  # written
        expected = self.attend(q, selected, self.layer.scaling)
        assert max(map(relative_error, out, expected)) < LIMIT


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def kinds(call):
    """What a call's kernels are compiled for."""
    q, cache, selection = call.arguments
    tensors = (*q, cache.data, selection.indices, selection.lengths)
    return type(cache), cache.data.stride(), [(x.dtype, x.shape[1:]) for x in tensors]


@steps
@caches
def test_each_kind_of_step(step, fp8, calls):
    worker = Worker(step, fp8)
    worker.backend.init_forward_metadata(worker.batch)
    worker.check_step()

    warm_up, call = calls
    assert warm_up.name == "warmup" and kinds(warm_up) == kinds(call)
    assert isinstance(call.arguments[1], mla_decode.PackedCache) == fp8


@caches
@pytest.mark.parametrize("step", ["decode", "verify", "draft-extend"])
def test_a_graphs_buffers_follow_the_batch(step, fp8, calls):
    """A replay reads the tensors that were captured, so those must hold the new counts."""
    worker = Worker(step, fp8)
    worker.backend.init_cuda_graph_state(max_bs=3, max_num_tokens=9)
    for prefixes, in_capture in ((1, 1, 1), True), ((150, 3, 64), False), ((9, 240, 127), False):
        worker.schedule(prefixes)
        worker.batch.spec_info = types.SimpleNamespace(
            extend_seq_lens_cpu=list(worker.new), extend_seq_lens_tensor=None
        )
        worker.backend.init_forward_metadata_out_graph(worker.batch, in_capture=in_capture)
        worker.check_step()

    assert len({call.arguments[2].lengths.data_ptr() for call in decodes(calls)}) == 1


@pytest.mark.skipif(DEVICE == "cpu", reason="captures a real graph")
@caches
def test_a_captured_graph_replays(fp8):
    worker, graph = Worker("verify", fp8), torch.cuda.CUDAGraph()
    q, selected = normal(9, HEADS, 576), worker.select()
    q_latent, q_rope = q.split((512, 64), dim=2)
    worker.backend.init_cuda_graph_state(max_bs=3, max_num_tokens=9)
    worker.backend.init_forward_metadata_out_graph(worker.batch, in_capture=True)
    with forward_context(ForwardContext(attn_backend=worker.backend)), torch.cuda.graph(graph):
        options = dict(save_kv_cache=False, q_rope=q_rope, topk_indices=selected)
        out = worker.layer(q_latent, None, None, worker.batch, **options)

    worker.schedule((150, 3, 64))
    selected.copy_(worker.select())
    worker.backend.init_forward_metadata_out_graph(worker.batch)
    graph.replay()
    assert relative_error(out, worker.attend(q, selected, worker.layer.scaling)) < LIMIT


@caches
def test_a_draft_models_backends_are_ours(fp8, calls):
    worker = Worker("decode", fp8)
    factory = DraftBackendFactory(worker.runner, topk=1, speculative_num_steps=3)
    drafts = factory.create_decode_backend()
    drafts.init_forward_metadata(worker.batch)
    for backend in drafts.attn_backends:
        worker.check_step(backend)

    worker = Worker("draft-extend", fp8)
    factory = DraftBackendFactory(worker.runner, topk=1, speculative_num_steps=3)
    backend = factory.create_draft_extend_backend()
    backend.init_forward_metadata(worker.batch)
    worker.check_step(backend)
    assert len(decodes(calls)) == 3


def test_a_draft_models_graph_buffers_follow_the_batch(calls):
    """Its steps share metadata, which SGLang copies into each one's buffers."""
    worker = Worker()
    drafts = DraftBackendFactory(worker.runner, 1, 3).create_decode_backend()
    drafts.init_cuda_graph_state(max_bs=3, max_num_tokens=3)
    for prefixes, in_capture in ((1, 1, 1), True), ((150, 3, 64), False):
        worker.schedule(prefixes)
        drafts.init_forward_metadata_out_graph(worker.batch, in_capture=in_capture)
        for backend in drafts.attn_backends:
            worker.check_step(backend)

    buffers = [call.arguments[2].lengths.data_ptr() for call in decodes(calls)]
    assert buffers[:2] == buffers[2:]


@steps
def test_an_unfused_top_k_gives_positions(step):
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        worker = Worker(step)
    selected = worker.select()
    positions = [
        [seen.index(slot) if slot >= 0 else -1 for slot in row]
        for seen, row in zip(worker.seen, selected.tolist(), strict=True)
    ]
    worker.backend.init_forward_metadata(worker.batch)
    worker.check_step(selected=selected, given=selected.new_tensor(positions))


@pytest.mark.parametrize("rows", [0, 2, 5], ids=["idle", "fewer", "more"])
def test_q_and_the_metadata_may_differ_in_their_padding(rows):
    worker = Worker()
    worker.backend.init_forward_metadata(worker.batch)
    q, selected = normal(rows, HEADS, 576), worker.select()[:rows]
    options = dict(q_rope=q[..., 512:], topk_indices=selected)
    out = worker.backend.forward_decode(
        q[..., :512], None, None, worker.layer, worker.batch, **options
    )

    assert out.shape == (rows, HEADS, 512) and not out[3:].any()
    if rows:
        expected = worker.attend(q[:3], selected, worker.layer.scaling)
        assert relative_error(out[1:3], expected[1:]) < LIMIT  # the first has no key cached


@pytest.fixture
def one_rank():
    group = types.SimpleNamespace(world_size=1, rank_in_group=0, is_last_rank=True)
    with get_parallel().override(tp_rank=0, attn_tp_rank=0, tp_group=group, attn_tp_group=group):
        yield


@steps
@caches
def test_the_models_attention_layer(step, fp8, calls, one_rank):
    """SGLang's own layer chooses its forward method by the backend's name, and lays out q."""
    worker = Worker(step, fp8)
    widths = dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    widths.update(q_lora_rank=128, kv_lora_rank=512)
    config = worker.runner.model_config.hf_config
    vars(config).update(rms_norm_eps=1e-6, q_lora_rank=128)
    layer = deepseek_v2.DeepseekV2AttentionMLA(config, 64, HEADS, **widths, layer_id=0)
    layer.to(DEVICE)
    for weight in layer.parameters():  # and no buffer, as RoPE's kernel takes its table in fp32
        weight.data = weight.data.bfloat16()
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.dim() == 2 else 2)
    w_kc, w_vc = layer.kv_b_proj.weight.unflatten(0, (HEADS, 256)).split(128, dim=1)
    layer.w_kc, layer.w_vc = w_kc, w_vc.transpose(1, 2)
    selected = worker.select()
    layer.indexer.forward = lambda **_: selected

    worker.backend.init_forward_metadata(worker.batch)
    hidden = normal(len(selected), 64)
    with torch.no_grad(), forward_context(ForwardContext(attn_backend=worker.backend)):
        with get_attn_tp_context().maybe_input_scattered(worker.batch):
            inputs = AttentionInputs(hidden, worker.batch, layer.prepare_qkv_latent)
            get_attn_tp_context().set_attn_inputs(inputs)
            out = layer(worker.batch.positions, hidden, worker.batch, zero_allocator=None)

    warm_up, call = calls
    assert kinds(warm_up) == kinds(call)
    latents = worker.attend(torch.cat(call.arguments[0], dim=2), selected, layer.scaling)
    values = torch.einsum("rhl,hvl->rhv", latents, w_vc.detach().double())
    expected = values.flatten(1) @ layer.o_proj.weight.detach().double().T
    assert relative_error(out[0] if isinstance(out, tuple) else out, expected) < 2 * LIMIT


def test_prefill_can_stay_sglangs(calls, monkeypatch):
    worker = Worker("prefill", prefill="flashmla_sparse")
    monkeypatch.setattr(dsa_backend, "concat_mla_absorb_q_general", lambda *q: torch.cat(q, 2))
    worker.backend._forward_flashmla_sparse = lambda q_all, kv_cache, page_table_1, sm_scale, **_: (
        worker.attend(q_all, page_table_1, sm_scale)
    )
    worker.backend.init_forward_metadata(worker.batch)
    worker.check_step()
    assert not decodes(calls) and worker.backend.dsa_decode_impl == "fa3"


def test_mi300s_unscaled_e4m3fnuz_rows(calls, monkeypatch):
    """SGLang packs only e4m3fn."""
    pool = kit.DSATokenToKVPool
    monkeypatch.setattr(
        kit, "DSATokenToKVPool", lambda **given: pool(**given | {"dtype": torch.float8_e4m3fnuz})
    )
    worker = Worker()
    worker.backend.init_forward_metadata(worker.batch)
    worker.check_step()
    assert calls[-1].arguments[1].data.dtype == torch.float8_e4m3fnuz


@caches
@pytest.mark.parametrize("rocm", [False, True])
def test_sglangs_dense_prefill_is_kept_unless_it_may_misread_the_cache(fp8, rocm):
    with override_platform(is_hip=rocm):
        assert Worker(fp8=fp8).backend.supports_mha_one_shot == (not (fp8 and rocm))


def test_glm_5s_fp8_cache_is_served_on_sm_120(monkeypatch):
    worker = Worker(fp8=True)
    worker.runner.model_config.hf_config.architectures = ["GlmMoeDsaForCausalLM"]
    with monkeypatch.context() as patch:  # a real GPU's kernels must not be built for that target
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (12, 0))
        backend = ATTENTION_BACKENDS["dsa"](worker.runner)
    backend.init_forward_metadata(worker.batch)
    worker.check_step(backend)


def test_a_soft_cap_is_refused():
    worker = Worker()
    worker.layer.logit_cap = 30.0
    worker.backend.init_forward_metadata(worker.batch)
    with pytest.raises(ValueError, match="logit_cap"):
        worker.check_step()


@steps
def test_sglangs_indexer_selects_by_our_scores(step, configure, monkeypatch):
    warmed, scored = [], []
    monkeypatch.setattr(indexer, "warmup", lambda *example: warmed.append(score_kinds(*example)))
    gather = deep_gemm.gather_operands
    monkeypatch.setattr(
        deep_gemm, "gather_operands", lambda *x: scored.append(score_kinds(*x[:4])) or gather(*x)
    )
    configure(dsa_topk_backend="torch")
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        worker = Worker(step)
        pages = worker.pool.get_index_k_with_scale_buffer(0)
        cache = indexer.quantize(normal(len(pages), PAGE, 128), layout="rows")
        pages.copy_(cache.data.flatten(1))
        q = normal(len(worker.seen), INDEX_HEADS, 128).to(torch.float8_e4m3fn)
        weights = torch.randn(len(q), INDEX_HEADS, 1, device=DEVICE)
        positions = select_with_sglangs_indexer(worker, q, weights)

    codes, scales = pages.split((PAGE * 128, PAGE * 4), dim=1)
    keys = codes.view(torch.float8_e4m3fn).double().reshape(-1, 128)
    keys *= scales.view(torch.float32).reshape(-1, 1)
    for row, slots in enumerate(worker.seen):
        expected = (weights[row] * (q[row].double() @ keys[slots].T).relu()).sum(0)
        chosen = expected[positions[row][positions[row] >= 0]].sort(descending=True).values
        assert relative_error(chosen, expected.topk(min(len(slots), TOP_K)).values) < 1e-3
    assert scored and all(kind in warmed for kind in scored)


def score_kinds(q, weights, cache, addressing):
    tensors = q, weights, *vars(addressing).values()
    return q.shape[1:], cache.data.dtype, cache.data.shape[-1], [x.dtype for x in tensors]


def select_with_sglangs_indexer(worker, q, weights):
    layer = dsa_indexer.Indexer(
        64,
        INDEX_HEADS,
        128,
        64,
        TOP_K,
        128,
        CONTEXT,
        1e4,
        0,
        "ue8m0",
    )
    layer.sm_count = 2  # it scores larger batches in parts
    worker.backend.init_forward_metadata(worker.batch)
    metadata = worker.backend.get_indexer_metadata(0, worker.batch)
    select = layer._get_topk_ragged if worker.mode == ForwardMode.EXTEND else layer._get_topk_paged
    arguments = dict(forward_batch=worker.batch, layer_id=0, weights=weights, metadata=metadata)
    if "enable_dual_stream" in inspect.signature(select).parameters:
        arguments["enable_dual_stream"] = False
    with forward_context(ForwardContext(attn_backend=worker.backend)):
        return select(q_fp8=q if q.is_cuda else q.as_subclass(OnDeviceZero), **arguments)


class OnDeviceZero(torch.Tensor):
    """SGLang's prefill asserts that q's device has an index."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cpu", 0)


def test_sglangs_own_kernels_are_left_alone(calls):
    worker = Worker(prefill="flashmla_sparse", decode="fa3")
    assert type(worker.backend) is sparse.SparseBackend.__base__
    assert not calls and not HookRegistry._hooks


@pytest.mark.parametrize(
    ("option", "value"), [("dsa_paged_mqa_logits_backend", "cutedsl"), ("enable_fp4_indexer", True)]
)
def test_kernels_that_read_a_schedule_keep_theirs(option, value, configure):
    """Ours is left unset."""
    if option not in ServerArgs.__struct_fields__:
        pytest.skip("this SGLang has no such option")
    configure(**{option: value})
    resolver = dsa_backend.resolve_paged_mqa_logits_metadata_fn
    assert isinstance(Worker().backend, sparse.SparseBackend)
    assert dsa_backend.resolve_paged_mqa_logits_metadata_fn is resolver


def test_a_renamed_method_is_an_error(monkeypatch):
    monkeypatch.delattr(sparse.SparseBackend.__base__, "_forward_fa3")
    with pytest.raises(RuntimeError, match=r"override for SparseBackend\._forward_fa3"):
        Worker()


@pytest.mark.parametrize("target", HOOKED, ids=lambda x: x.split(".")[-1])
def test_a_hook_that_cannot_be_set_is_an_error(target, monkeypatch):
    HookRegistry._patched.add(target)  # as by another plugin
    with pytest.raises(RuntimeError, match=f"could not replace {target}"):
        Worker()
    monkeypatch.delattr(target)
    with pytest.raises(RuntimeError, match=f"does not fit this SGLang.* no {target}"):
        Worker()


@pytest.mark.parametrize("without_deep_gemm", [False, True])
def test_one_log_line_names_our_kernels(without_deep_gemm, caplog, monkeypatch):
    monkeypatch.setattr(announce, "_announced", set())
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", str(without_deep_gemm))
    resolver = dsa_indexer.resolve_fp8_paged_mqa_logits_fn
    with caplog.at_level(logging.INFO):
        DraftBackendFactory(Worker().runner, 1, 3).create_decode_backend()

    [line] = [message for message in caplog.messages if message.startswith("mla_decode ")]
    assert line.startswith(f"mla_decode {mla_decode.__version__} decodes with kernels: ")
    assert ("torch" in line) == (DEVICE == "cpu")
    assert ("indexer" in line) == without_deep_gemm
    assert (dsa_indexer.resolve_fp8_paged_mqa_logits_fn is not resolver) == without_deep_gemm
