"""vLLM's MLA layer and metadata builders with our backends, against attention in float64.

With a GPU the tensors are on it, and the layer is captured in a graph and replayed. On a CPU the
replay is a second call with the first call's metadata. There is no engine: `Runner` plays its part.
"""

import types

import cache_op  # noqa: F401
import pytest
import torch
import vllm
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

import mla_decode
from mla_decode.integrations.vllm import common, dense
from mla_decode.integrations.vllm.common import LONGEST_DECODE

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADS, HEAD_WIDTH, SCALE, FP8_SCALE = 16, 128, 0.1, 0.02
BLOCK, BATCH = 64, 4
LONGEST, TOP_K = (8192, 2048) if DEVICE.type == "cuda" else (320, 128)
IS_OLDEST = vllm.__version__.startswith("0.33.")
LIMIT = 1e-2  # the layer rounds the absorbed query, the attended latent and its output to bf16


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
        distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
        distributed.initialize_model_parallel(backend="gloo")
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def engine_config(cache_type, dtype, latent, rope, drafts, ranks):
    config = VllmConfig()
    widths = dict(kv_lora_rank=latent, qk_rope_head_dim=rope)
    widths.update(qk_nope_head_dim=HEAD_WIDTH, v_head_dim=HEAD_WIDTH)
    config.model_config = types.SimpleNamespace(
        dtype=dtype,
        max_model_len=LONGEST,
        hf_text_config=types.SimpleNamespace(index_topk=TOP_K, **widths),
        model_arch_config=types.SimpleNamespace(total_num_attention_heads=HEADS),
        get_head_size=lambda: latent + rope,
    )
    config.speculative_config = types.SimpleNamespace(
        num_speculative_tokens=drafts, parallel_drafting=False, max_num_new_slots_for_drafting=0
    )
    config.cache_config.cache_dtype, config.cache_config.block_size = cache_type, BLOCK
    config.scheduler_config.max_num_seqs = BATCH
    config.kernel_config.enable_jit_warmup = False
    config.parallel_config.tensor_parallel_size = ranks
    return config, widths


class Runner:
    """One layer, its cache, and the buffers that a model runner keeps from step to step."""

    def __init__(
        self, sparse, cache_type="auto", dtype=torch.bfloat16, widths=(512, 64), **options
    ):
        torch.manual_seed(0)
        self.sparse, self.cache_type, self.dtype, self.widths = sparse, cache_type, dtype, widths
        self.q_len, self.sinks = options.pop("q_len", 1), options.get("sinks")
        self.causal = not options.get("non_causal_multi_token_decode")
        layers_in_a_block, tokens = options.pop("layers_in_a_block", 1), options.pop("tokens", 0)
        # On a GPU, a warm-up compiles kernels that a test never runs.
        warms_up = options.pop("warms_up", DEVICE.type == "cpu")
        ranks = options.pop("ranks", 1)
        config, dimensions = engine_config(cache_type, dtype, *widths, self.q_len - 1, ranks)
        backend = AttentionBackendEnum["MLA_DECODE_SPARSE" if sparse else "MLA_DECODE"].get_class()
        tokens = tokens or BATCH * self.q_len
        self.selected = self.buffer(tokens, TOP_K)
        with set_current_vllm_config(config), set_default_torch_dtype(dtype):
            with DEVICE:
                expand = ColumnParallelLinear(widths[0], HEADS * 2 * HEAD_WIDTH, bias=False)
                expand.weight.data.normal_(std=widths[0] ** -0.5)
                self.layer = MLAAttention(
                    num_heads=HEADS,
                    scale=SCALE,
                    q_lora_rank=None,
                    kv_b_proj=expand,
                    cache_config=config.cache_config,
                    prefix="layer.0",
                    attn_backend=backend,
                    use_sparse=sparse,
                    topk_indices_buffer=self.selected if sparse else None,
                    **dimensions,
                    **options,
                )
                self.layer.process_weights_after_loading(*[dtype] * IS_OLDEST)
            self.layer._k_scale.fill_(FP8_SCALE)
            if IS_OLDEST:
                spec = backend.customize_spec(self.layer.get_kv_cache_spec(config))
            else:
                spec = backend.customize_spec(self.layer.get_kv_cache_config(config).spec)
            self.builder = backend.get_builder_cls()(spec, ["layer.0"], config, DEVICE)
            self.builder._warm = not warms_up

        blocks = BATCH * LONGEST // BLOCK
        width = spec.state_content_size_bytes // spec.dtype.itemsize
        pool = self.buffer(blocks, layers_in_a_block, BLOCK, width, dtype=spec.dtype)
        self.layer.bind_kv_cache(pool[:, -1:])
        self.table = torch.randperm(blocks).view(BATCH, -1).int().to(DEVICE)
        self.starts, self.lengths = self.buffer(BATCH + 1), self.buffer(BATCH)
        self.slots = self.buffer(tokens, dtype=torch.int64)
        self.q = self.buffer(tokens, HEADS, HEAD_WIDTH + widths[1], dtype=dtype)
        self.new = self.buffer(tokens, sum(widths), dtype=dtype)
        self.out = self.buffer(tokens, HEADS * HEAD_WIDTH, dtype=dtype)

        self.context = torch.randn(BATCH, LONGEST, sum(widths), device=DEVICE).to(dtype)
        offsets = torch.arange(BLOCK, device=DEVICE)
        self.slot_of = (self.table[:, :, None].long() * BLOCK + offsets).flatten(1)
        self.write(self.context.flatten(0, 1), self.slot_of.flatten())

    @staticmethod
    def buffer(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    def write(self, tokens, slots):
        layer, (latent, rope) = self.layer, tokens.split(self.widths, 1)
        cache = layer.kv_cache
        layer.update_kv_cache(
            latent, rope[:, None], cache, slots, None, self.cache_type, layer._k_scale
        )

    def prepare(self, lengths, q_lens=None):
        """Fill the buffers for a step and build its metadata. Other requests are padding."""
        q_lens = q_lens or [self.q_len] * len(lengths)
        padding = [0] * (BATCH - len(lengths))
        starts = torch.tensor([0, *q_lens, *padding]).cumsum(0).int()
        self.starts.copy_(starts)
        self.lengths.copy_(torch.tensor([*lengths, *padding]))
        self.rows = [
            (request, position, length)
            for request, (length, q_len) in enumerate(zip(lengths, q_lens, strict=True))
            for position in range(length - q_len, length)
        ]
        self.q.normal_()
        self.new.normal_()
        self.slots.fill_(-1)
        self.selected.fill_(-1)
        for row, (request, position, _) in enumerate(self.rows):
            self.slots[row] = self.slot_of[request, position]
            self.context[request, position] = self.new[row]
            chosen = torch.randperm(position + 1)[:TOP_K]
            self.selected[row, : len(chosen)] = chosen
        self.common = CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=starts,
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.cpu(),
            num_reqs=BATCH,
            num_actual_tokens=len(self.q),
            max_query_len=max(q_lens),
            max_seq_len=max(lengths),
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            causal=self.causal,
        )
        return self.builder.build(0, self.common)

    def forward(self, metadata):
        self.write(self.new, self.slots)
        latent, rope = self.new.split(self.widths, 1)
        cache = self.layer.kv_cache
        self.layer.forward_impl(self.q, latent, rope[:, None], cache, metadata, self.out)

    def capture(self):
        """As vLLM does, on the shortest sequences. Returns the replay."""
        self.prepare([self.q_len] * BATCH)
        metadata = self.builder.build_for_cudagraph_capture(self.common)
        self.forward(metadata)
        if DEVICE.type == "cpu":
            return lambda: self.forward(metadata)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.forward(metadata)
        return graph.replay

    def stored(self, request):
        """The request's tokens in float64, read from the cache by vLLM's description of it."""
        raw = self.layer.kv_cache[self.table[request].long()].flatten(0, 1)
        if self.cache_type == "fp8":
            return raw.view(torch.float8_e4m3fn).double() * FP8_SCALE
        if self.cache_type == "mxfp4_mla":
            codes = torch.stack([raw[:, :256] & 15, raw[:, :256] >> 4], 2).flatten(1).long()
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE).double()
            scales = (raw[:, 256:].double() - 127).exp2().repeat_interleave(32, 1)
            return torch.cat([sizes, -sizes])[codes] * scales
        if self.cache_type != "fp8_ds_mla":
            return raw.double()
        codes, scales, rope = (part.contiguous() for part in raw.split([512, 16, 128], 1))
        scales = scales.view(torch.float32).repeat_interleave(128, 1)
        latent = codes.view(common.current_platform.fp8_dtype()).double() * scales
        return torch.cat([latent, rope.view(torch.bfloat16).double()[:, : self.widths[1]]], 1)

    def error(self, step=1):
        """The largest relative error of an output row, or of one row in each `step`."""
        weight = self.layer.kv_b_proj.weight.double().view(HEADS, 2, HEAD_WIDTH, -1)
        errors = []
        for row, (request, position, length) in list(enumerate(self.rows))[::step]:
            seen = torch.arange(position + 1 if self.causal else length, device=DEVICE)
            if self.sparse:
                seen = self.selected[row][self.selected[row] >= 0].long()
            tokens, given = self.stored(request)[seen], self.context[request, seen].double()
            rounding = 0.2 if self.cache_type == "mxfp4_mla" else 0.05
            assert ((tokens - given).norm(dim=1) < rounding * given.norm(dim=1)).all()
            latent, rope = tokens.split(self.widths, 1)
            q_plain, q_rope = self.q[row].double().split([HEAD_WIDTH, self.widths[1]], 1)
            q_latent = torch.einsum("hd,hdl->hl", q_plain, weight[:, 0])
            scores = (q_latent @ latent.T + q_rope @ rope.T) * SCALE
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks.double()[:, None]], 1)
            attended = scores.softmax(1)[:, : len(seen)] @ latent
            expected = torch.einsum("hl,hdl->hd", attended, weight[:, 1]).flatten()
            errors.append((self.out[row] - expected).norm() / expected.norm())
        assert self.out.isfinite().all()  # padding too, as it goes on through the model
        return float(torch.stack(errors).max())


CASES = {
    "dense-bf16": dict(sparse=False),
    "dense-fp8-drafts": dict(sparse=False, cache_type="fp8", q_len=4),
    "dense-fp16-interleaved": dict(sparse=False, dtype=torch.float16, layers_in_a_block=2),
    "dense-656": dict(sparse=False, cache_type="fp8_ds_mla"),
    "dense-noncausal": dict(sparse=False, q_len=3, non_causal_multi_token_decode=True),
    "dense-256+64": dict(sparse=False, widths=(256, 64)),
    "sparse-bf16": dict(sparse=True),
    "sparse-656-drafts": dict(sparse=True, cache_type="fp8_ds_mla", q_len=2),
    "sparse-fp8-interleaved": dict(sparse=True, cache_type="fp8", layers_in_a_block=2),
    "sparse-656-no-rope": dict(sparse=True, cache_type="fp8_ds_mla", widths=(512, 0)),
    "sparse-sink": dict(sparse=True, sinks=torch.linspace(0, 8, HEADS, device=DEVICE)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_captured_step_replays_with_new_lengths(case):
    runner = Runner(**CASES[case])
    replay = runner.capture()
    errors = []
    for lengths in ([LONGEST, 5, BLOCK + 1, LONGEST // 2], [BLOCK, LONGEST - 7]):
        runner.prepare(lengths)
        replay()
        errors.append(runner.error())
    print(f"{case} on {DEVICE}: largest relative error {max(errors):.1e}")
    assert all(error < LIMIT for error in errors)


@pytest.mark.parametrize(("cache_type", "rope"), [("fp8_ds_mla", 64), ("mxfp4_mla", 0)])
def test_the_packed_caches_of_an_mi300(cache_type, rope, monkeypatch):
    if IS_OLDEST and cache_type == "mxfp4_mla":
        pytest.skip("this release has no such cache")
    platform = types.SimpleNamespace(fp8_dtype=lambda: torch.float8_e4m3fnuz)
    monkeypatch.setattr(common, "current_platform", platform)
    runner = Runner(sparse=True, cache_type=cache_type, widths=(512, rope))
    runner.forward(runner.prepare([70, LONGEST]))
    assert runner.error() < LIMIT


@pytest.mark.skipif(IS_OLDEST, reason="this release does not share a prefill among ranks")
def test_a_prefill_that_ranks_share_is_warmed_up_and_served(monkeypatch):
    """vLLM is configured for two ranks, but its group has one, whose share is then everything."""

    def warmup(q, *arguments, **options):
        warmed.append(q.shape[1:] if isinstance(q, torch.Tensor) else "pair")
        return ()

    warmed = []
    monkeypatch.setattr(mla_decode, "warmup", warmup)
    runner = Runner(sparse=True, tokens=10, ranks=2, shardq_eligible=True, warms_up=True)
    runner.builder.vllm_config.attention_config.sparse_mla_shard_q_min_tokens = 9
    metadata = runner.prepare([40, LONGEST], q_lens=[1, 9])
    runner.forward(metadata)
    assert metadata.shardq.num_tokens_per_rank == [9] and runner.error() < LIMIT
    assert warmed == ["pair", (HEADS, 576), (2 * HEADS, 576)]

    sinks = torch.zeros(HEADS, device=DEVICE)  # of which a rank has only its own
    assert not Runner(sparse=True, ranks=2, shardq_eligible=True, sinks=sinks).layer.use_shardq


def test_ragged_drafts():
    runner = Runner(sparse=False, q_len=4)
    runner.forward(runner.prepare([70, 4, LONGEST], q_lens=[1, 4, 2]))
    assert runner.error() < LIMIT


@pytest.fixture
def cheap_calls(monkeypatch):
    """At these small sizes, a second call would never pay."""
    monkeypatch.setattr(dense, "_SCORES_FOR_A_CALL", 5 * HEADS * LONGEST)


@pytest.mark.parametrize(
    ("q_lens", "tokens_of_calls"),
    [
        ([2, 1, 9, 70], [3, 79 + 5]),
        ([2, LONGEST_DECODE], [2, LONGEST_DECODE + 5]),
        ([2, 8], [10 + 5]),  # too short a turn
        ([3, 70], [73 + 5]),  # none is generating
        ([70, 2, 1], [73 + 5]),  # out of vLLM's usual order
    ],
)
def test_long_follow_up_turns_are_decoded_apart_from_generating_requests(
    q_lens, tokens_of_calls, cheap_calls, monkeypatch
):
    def decode(q, *arguments, **options):
        calls.append(len(q[0]))
        return real_decode(q, *arguments, **options)

    calls, real_decode = [], mla_decode.decode
    monkeypatch.setattr(mla_decode, "decode", decode)
    runner = Runner(sparse=False, q_len=2, tokens=sum(q_lens) + 5)  # with 5 rows of padding
    metadata = runner.prepare([80, LONGEST, 9, 300][: len(q_lens)], q_lens)
    runner.forward(metadata)
    assert calls == tokens_of_calls and not metadata.num_prefills
    assert runner.error(step=1 + max(q_lens) // 100) < LIMIT


@pytest.mark.parametrize("q_len", [7, LONGEST_DECODE + 1], ids=["turn", "prefill"])
def test_many_sparse_tokens_beyond_top_k_go_through_decode(q_len):
    runner = Runner(sparse=True, tokens=1 + q_len)
    metadata = runner.prepare([9, LONGEST], q_lens=[1, q_len])
    runner.forward(metadata)
    assert bool(metadata.num_prefills) == (q_len > LONGEST_DECODE)
    assert runner.error(step=1 + q_len // 100) < LIMIT


@pytest.mark.parametrize("interleave", [1, 16])
@pytest.mark.parametrize("q_lens", [[3, 3, 3, 3], [3, 3, 40, 18]], ids=["drafts", "turns"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_context_parallel_ranks_merge_to_the_whole(sparse, q_lens, interleave, cheap_calls):
    """One process plays two ranks in turn, and merges their results by the LSE."""
    whole, ranks = Runner(sparse, q_len=3, tokens=sum(q_lens)), 2
    q = torch.randn(len(whole.q), HEADS, 576, device=DEVICE).bfloat16()
    metadata = whole.prepare([3, 34, 97, LONGEST], q_lens)
    whole.write(whole.new, whole.slots)
    expected, _ = whole.layer.impl.forward_mqa(q, whole.layer.kv_cache, metadata, whole.layer)

    results = []
    for rank in range(ranks):
        part = Runner(sparse, q_len=3, tokens=sum(q_lens))
        impl, builder = part.layer.impl, part.builder
        impl.dcp_rank, impl.dcp_world_size, impl.need_to_return_lse_for_decode = rank, ranks, True
        builder.dcp_world_size, builder.cp_kv_cache_interleave_size = ranks, interleave
        held = whole.context[:, torch.arange(LONGEST) // interleave % ranks == rank]
        part.write(held.flatten(0, 1), part.slot_of[:, : held.shape[1]].flatten())
        part.selected.copy_(whole.selected)
        lengths = get_dcp_local_seq_lens(whole.lengths, ranks, rank, interleave)
        local = whole.common.replace(block_table_tensor=part.table, dcp_local_seq_lens=lengths)
        results.append(
            impl.forward_mqa(q, part.layer.kv_cache, builder.build(0, local), part.layer)
        )

    merged, _ = mla_decode.merge_shards(*zip(*results, strict=True))
    assert ((merged - expected).float().norm(dim=2) < LIMIT * expected.float().norm(dim=2)).all()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_warmup_is_given_the_call_that_follows(sparse, monkeypatch):
    def spy(name):
        function = getattr(mla_decode, name)

        def record(q, cache, addressing, **options):
            given = {key for key, value in options.items() if value is not None}
            given -= {"max_q_len", "tokens", "slots"}
            forms = [(part.shape[1:], part.dtype) for part in (*q, cache.data)]
            calls[name] = (forms, cache.data.stride(), type(cache), type(addressing), given)
            assert options["batch_invariant"]
            assert options.get("max_q_len", LONGEST_DECODE) == LONGEST_DECODE
            return function(q, cache, addressing, **options)

        monkeypatch.setattr(mla_decode, name, record)

    calls = {}
    spy("warmup"), spy("decode")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(sparse, "fp8", q_len=4, layers_in_a_block=2, warms_up=True)
    metadata = runner.prepare([40, 9])
    assert list(calls) == ["warmup"]
    runner.forward(metadata)
    assert calls["warmup"] == calls["decode"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(dict(sliding_window=64), "sliding_window"), (dict(widths=(448, 64)), r"has 448\+64")],
)
def test_an_unsupported_layer_is_refused_as_it_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        Runner(sparse=False, **options)
