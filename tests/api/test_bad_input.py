"""Bad arguments are refused by name. Bad index values stay inside their buffers."""

import random

import pytest
import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    TokenIndices,
    custom_kernel,
    decode,
    generate_input,
)
from tests.support.cases import ADDRESSINGS, DEVICE, TASK_FORMATS, assert_exact, ints, make_case


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


Q, KV, SPANS = zeros(2, 16, 576), zeros(8, 576), ints([0, 4, 8])
FP8, ONE = KV.to(torch.float8_e4m3fn), zeros(1, dtype=torch.float32)
CODES, SCALES = zeros(8, 288, dtype=torch.uint8), zeros(8, 18, dtype=torch.uint8)
GOOD = {"q": Q, "cache": DenseCache(KV), "addressing": Contiguous(SPANS), "sm_scale": 1.0}


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("q", [1.0], "q must be a tensor"),
        ("q", Q.float(), "q must be .*bfloat16"),
        ("q", Q[..., :512], "q must have shape"),
        ("q", Q[0], "q must have shape"),
        ("q", zeros(2, 576, 16).mT, "q must have stride 1"),
        ("q", zeros(3, 16, 576), "pass qo_indptr"),
        ("cache", KV, "cache must be a DenseCache"),
        ("cache", DenseCache(FP8), "cache data must be .*bfloat16"),
        ("cache", DenseCache(KV.to("meta")), "cache data is on meta"),
        ("cache", DenseCache(zeros(2, 4, 2, 576)), "cache data must have shape"),
        ("cache", DenseCache(zeros(576, 8).T), "cache data must have stride 1"),
        ("cache", DenseCache(KV[:1].expand(2**30 + 1, 576)), "over the limit"),
        ("cache", Fp8Cache(KV, ONE), "cache data must be .*float8"),
        ("cache", Fp8Cache(FP8, "1"), "cache scale must be a number"),
        ("cache", Fp8Cache(FP8, float("inf")), "cache scale must be finite"),
        ("cache", Fp8Cache(FP8, ONE, torch.float8_e4m3fnuz), "cache data must be .*e4m3fnuz"),
        ("cache", Fp8Cache(FP8, ONE, torch.float8_e5m2), "dtype must be"),
        ("cache", Fp8Cache(FP8, None), "scale, not None"),
        ("cache", Fp8Cache(FP8, ONE.half()), "cache scale must be .*float32"),
        ("cache", Fp8Cache(FP8, ONE.repeat(8)), "cache scale must have shape"),
        ("cache", Mxfp4Cache(CODES, SCALES[:7]), "7 rows, too few for 8"),
        ("cache", Mxfp4Cache(CODES, SCALES[:, :16]), "cache scale must have shape"),
        ("addressing", SPANS, "addressing must be a Contiguous"),
        ("addressing", Contiguous(SPANS.float()), "kv_indptr must be .*int32"),
        ("addressing", Contiguous(SPANS.to("meta")), "kv_indptr is on meta"),
        ("addressing", Contiguous(SPANS.repeat(2)[::2]), "kv_indptr must have stride 1"),
        ("addressing", Contiguous(SPANS, 5), "equal_length is 5"),
        ("addressing", Contiguous(SPANS, 4.0), "equal_length must be an int"),
        ("addressing", TokenIndices(SPANS, None), "kv_indices must be a tensor"),
        ("addressing", TokenIndices(SPANS, SPANS[None]), "kv_indices must have shape"),
        ("addressing", BlockTable(SPANS[None], SPANS[:2]), "block table must have shape"),
        ("qo_indptr", SPANS[:2], "qo_indptr must have shape"),
        ("sm_scale", None, "sm_scale must be a number"),
        ("sm_scale", float("nan"), "sm_scale must be finite"),
        ("out", zeros(2, 16, 576), "out must have shape"),
        ("out", zeros(2, 16, 512).half(), "out must be .*bfloat16"),
        ("out", zeros(2, 1, 512).expand(2, 16, 512), "rows overlap"),
        ("out", Q[..., :512], "out must not share memory with q"),
        ("q", (Q[..., :448], Q[..., 448:]), r"q must have shape \(total_q, heads, 512\)"),
        ("q", (Q[..., :512], Q[:1, :, 512:]), "q's RoPE part must have shape"),
        ("q", (Q[..., :512], Q[..., 512:].half()), "q's RoPE part must be .*bfloat16"),
        ("q", (Q,), "q must be a tensor, or a"),
        ("sink", zeros(16), "sink must be .*float32"),
        ("sink", ONE, "sink must have shape"),
        ("max_sms", 0, "max_sms must be at least 1"),
        ("max_sms", 1.5, "max_sms must be an int"),
        ("backend", "cuda", "backend must be one of"),
        ("backend", "aiter", "backend 'aiter' cannot run this call: it needs"),
        ("table", "tuning.json", "TuningTable.load"),
    ],
)
def test_decode_refuses(argument, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode(**{**GOOD, argument: value})


def test_tensors_that_hold_no_values():
    q, kv, spans = (tensor.to("meta") for tensor in (Q, KV, SPANS))
    with pytest.raises(ValueError, match="cache data is on the meta device"):
        decode(q, DenseCache(kv), Contiguous(spans), sm_scale=1.0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("batch_size", 3),
        ("num_heads", 32),
        ("num_kv_heads", 2),
        ("qk_head_dim", 192),
        ("kv_lora_rank", 256),
        ("qk_rope_head_dim", 32),
        ("v_head_dim", 128),
        ("q_seq_len", 4),
        ("q_seq_len", 0),
        ("kv_seq_len", 99),
        ("kv_seq_len", "8"),
    ],
)
def test_a_config_that_contradicts_the_tensors(key, value):
    data = generate_input(2, 1, 8)
    data[4][key] = value
    with pytest.raises((TypeError, ValueError), match=key):
        custom_kernel(data)
    del data[4][key]
    with pytest.raises(ValueError, match=f"config lacks.*{key}"):
        custom_kernel(data)


@pytest.mark.parametrize(
    ("kv_data", "kv_format", "message"),
    [
        ({}, None, "kv_data must hold one of"),
        (KV, None, "kv_data must be a dict"),
        ({"bf16": KV}, None, r"shape \(total_kv, 1, width\)"),
        ({"fp8": FP8}, None, "pair of cache and scale"),
        ({"bf16": KV}, "fp8", r"holds only \['bf16'\]"),
        ({"bf16": KV}, "int4", "kv_format must be one of"),
    ],
)
def test_custom_kernel_refuses(kv_data, kv_format, message):
    q, _, *rest = generate_input(2, 1, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        custom_kernel((q, kv_data, *rest), kv_format=kv_format)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("addressing", Contiguous(ints([0, 4, 9])), r"kv_indptr\[2\] is 9, outside the 8 slots"),
        ("addressing", Contiguous(ints([0, 5, 4])), r"kv_indptr\[2\] is 4, less than"),
        ("addressing", Contiguous(ints([0, 3, 8]), 4), r"kv_indptr\[1\] is 3, but all"),
        ("addressing", TokenIndices(ints([0, 1, 2]), ints([-1, 8])), r"kv_indices\[1\] is 8"),
        ("addressing", BlockTable(ints([[0], [8]]), ints([1, 1])), r"block table\[1, 0\] is 8"),
        ("addressing", BlockTable(ints([[0], [1]]), ints([1, 2])), r"lengths\[1\] is 2"),
        ("qo_indptr", ints([0, 1, 3]), r"qo_indptr\[2\] is 3"),
    ],
)
def test_the_index_check_reports(argument, value, message):
    with pytest.raises(ValueError, match=message):
        decode(**{**GOOD, argument: value}, check_indices=True)


@pytest.mark.parametrize("addressing", ADDRESSINGS)
def test_the_index_check_passes_unused_garbage(engine, addressing):
    case = make_case([20, 0, 3], "bf16", addressing)
    assert_exact(engine(case, check_indices=True), case)


def _fenced(tensor, fence):
    """A copy with a wide fence on both sides, and the memory that holds all three."""
    memory = tensor.new_full((tensor.numel() + 2 * 2**16,), fence)
    return memory[2**16 : -(2**16)].view_as(tensor).copy_(tensor), memory


@pytest.mark.parametrize(
    ("addressing", "kv_format", "dtype"),
    [
        (addressing, TASK_FORMATS[(at + shift) % 3], dtype)
        for at, addressing in enumerate(ADDRESSINGS)
        for shift, dtype in enumerate([torch.int32, torch.int64])
    ],
)
def test_wild_indices_stay_inside_the_buffers(engine, addressing, kv_format, dtype):
    """Reading the fences makes NaN. Writing them changes them."""
    case = make_case([30, 70, 5], kv_format, addressing, q_lens=[1, 2, 1], index_dtype=dtype)
    finite = make_case([case.cache.data[..., 0].numel()], kv_format).cache
    tensors = []
    for name, like in list(vars(case.cache).items())[:2]:
        raw = getattr(finite, name).view(torch.uint8).flatten()[: like.nbytes]
        fence = 0x80 if like.dtype == torch.float8_e4m3fnuz else 0xFF
        tensors.append(_fenced(raw, fence)[0].view(like.dtype).view(like.shape))
    case.cache, case.q = type(case.cache)(*tensors), _fenced(case.q, torch.nan)[0]
    indices = [value for value in vars(case.addressing).values() if value is not None]
    extremes = torch.iinfo(dtype).min, torch.iinfo(dtype).max, 2**30, -1, -40, 0, 2, 4, 9, 108, 150

    draw = random.Random(0)
    for _ in range(8):
        tensor = draw.choice([*indices, *indices, case.options["qo_indptr"]]).view(-1)
        for _ in range(1 + len(tensor) // 4):
            tensor[draw.randrange(len(tensor))] = draw.choice(extremes)
        out, memory = _fenced(torch.zeros_like(case.q[..., :512]), 7.0)
        engine(case, out=out)
        assert out.isfinite().all()
        out.fill_(7.0)
        assert memory.eq(7.0).all()
