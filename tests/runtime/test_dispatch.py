"""Which kernel and settings each kind of call gets on each device. No GPU is needed."""

import dataclasses

import pytest
import torch

import mla_decode
from devtools.offline import example_problem
from mla_decode.api import compiling
from mla_decode.kernels import interface
from mla_decode.kernels.common.arguments import Batch, Queries, Results
from mla_decode.kernels.hopper import choice, launch
from mla_decode.runtime import dispatch
from mla_decode.runtime.registry import KERNELS
from tests.support.cases import ints, make_case


def _sized(problem, batch, kv_len, q_len=1):
    shape = problem.shape._replace(batch=batch, kv_len=kv_len, q_len=q_len)
    return dataclasses.replace(problem, shape=shape, total_q=batch * q_len)


@pytest.mark.parametrize(
    ("arch", "kv_format", "heads", "batch", "kv_len", "kernel", "tiling", "partitions"),
    [
        ("sm_90", "fp8", 16, 4, 1024, "hopper", (16, 16, 12, 3), 64),
        ("sm_90", "fp8", 16, 64, 1024, "hopper", (16, 16, 12, 3), 128),
        ("sm_90", "fp8", 16, 256, 8192, "hopper", (16, 16, 12, 3), 128),
        ("sm_90", "bf16", 16, 1, 300, "hopper", (16, 16, 12, 2), 5),
        ("sm_90", "bf16", 16, 64, 1024, "hopper", (16, 16, 12, 2), 128),
        ("sm_90", "bf16", 16, 256, 8192, "hopper", (16, 16, 12, 2), 128),
        ("sm_90", "mxfp4", 16, 4, 1024, "hopper", (64, 16, 12, 3), 64),
        ("sm_90", "mxfp4", 16, 64, 1024, "hopper", (64, 16, 12, 3), 128),
        ("sm_90", "fp8", 32, 64, 4096, "hopper", (64, 64, 12, 3), 128),
        ("sm_90", "bf16", 64, 64, 4096, "hopper", (64, 64, 12, 3), 128),
        ("sm_90", "fp8", 128, 64, 4096, "hopper", (64, 64, 12, 3), 64),
        ("sm_90", "fp8", 128, 1, 4096, "hopper", (16, 16, 12, 3), 16),
        ("gfx950", "bf16", 16, 64, 8192, "gfx950", (64, 16, 4, 2, "exact", True), 256),
        ("gfx950", "fp8", 16, 4, 1024, "gfx950", (128, 16, 4, 2, "exact", True), 32),
        ("gfx950", "mxfp4", 32, 64, 8192, "gfx950", (128, 16, 4, 2, "exact", False), 128),
        ("gfx942", "fp8_fnuz", 16, 64, 8192, "portable", (32, 16, 4, 2), 576),
        ("sm_80", "bf16", 16, 64, 8192, "portable", (32, 16, 4, 3), 216),
        ("sm_100", "fp8", 128, 64, 8192, "portable", (64, 32, 8, 3), 37),
        ("gfx1100", "fp8", 16, 64, 8192, "portable", (16, 16, 16, 1), 48),
    ],
)
def test_default_settings(arch, kv_format, heads, batch, kv_len, kernel, tiling, partitions):
    problem = _sized(example_problem(arch, kv_format, heads=heads), batch, kv_len)
    assert dispatch.choose(problem, None).config == (kernel, interface.Tiling(*tiling), partitions)


@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
@pytest.mark.parametrize("heads", [16, 32, 64, 128])
@pytest.mark.parametrize("batch", [1, 8, 48, 160])
def test_a_block_table_far_wider_than_the_lengths_costs_little(kv_format, heads, batch):
    """By the model's own times, for ragged lengths of about 4,000.

    One sequence might fill its table, and the tiling for that costs a short one more.
    """
    example = example_problem("sm_90", kv_format, "paged", heads)
    work = choice._work_of(_sized(example, batch, 4000))

    def microseconds(pages):
        chosen = choice.default_choice(_sized(example, batch, 64 * pages))
        return choice._microseconds(example.variant.kv.format, work, chosen, equal=False)

    ratios = [microseconds(pages) / microseconds(128) for pages in (2560, 2**14)]
    assert max(ratios) < (1.45 if batch == 1 else 1.2)


@pytest.mark.parametrize(
    ("kv_format", "keywords", "refusal"),
    [
        *(
            (name, {}, None)
            for name in ("fp16", "mxfp4", "v3.2", "v3.2-no-rope", "v4", "v4.1-fp8", "v4.1-fp4")
        ),
        ("bf16", {"width": 512, "batch_invariant": True}, None),
        ("fp8", {"q_dtype": torch.float16, "out": torch.zeros(2, 16, 512)}, None),
        ("v4", {"extra": "v4"}, None),
        ("v4.1-fp8", {"extra": "v4.1-fp4"}, None),
        ("fp8", {"extra": "fp8"}, "no extra fp8 cache"),
        ("fp8_fnuz", {}, "no fp8_fnuz cache"),
        ("bf16", {"width": 320}, "no width 320"),
        ("bf16", {"q_dtype": torch.float16}, "takes two products"),
        ("bf16", {"out": torch.zeros(2, 16, 513)[..., 1:]}, "no unaligned out"),
    ],
)
def test_what_hopper_takes_and_what_it_hands_over(kv_format, keywords, refusal):
    def kernel(**backend):
        problem = example_problem("sm_90", kv_format, "topk", **keywords, **backend)
        return dispatch.choose(problem, None).kernel.name

    assert kernel() == ("portable" if refusal else "hopper")
    assert kernel(backend="portable") == "portable"
    if refusal:
        with pytest.raises(ValueError, match=f"backend 'hopper' cannot run this call: .*{refusal}"):
            kernel(backend="hopper")


@pytest.mark.parametrize(
    ("kv_format", "keywords", "refusal"),
    [
        ("mxfp4", {"sink": torch.zeros(16), "out": torch.zeros(2, 16, 512)}, None),
        ("v4.1-fp8", {"extra": "v4.1-fp4", "batch_invariant": True}, None),
        ("bf16", {"width": 320}, "no width 320"),
        ("v3.2", {"q_dtype": torch.float16}, "no fp16 q with a v3.2 cache"),
        ("fp16", {"q_dtype": torch.bfloat16}, "no bf16 q with a fp16 cache"),
        ("fp8", {"extra": "fp8"}, "no extra fp8 cache beside a fp8 cache"),
    ],
)
def test_what_gfx950_takes_and_what_it_hands_over(kv_format, keywords, refusal):
    problem = example_problem("gfx950", kv_format, "topk", **keywords)
    assert dispatch.choose(problem, None).kernel.name == ("portable" if refusal else "gfx950")
    (own,) = (kernel for kernel in KERNELS if kernel.name == "gfx950")
    assert own.refusal(problem) == (refusal and f"it takes {refusal}")


def test_a_feature_that_no_kernel_lists_is_refused_by_all(monkeypatch):
    monkeypatch.setattr(interface, "features_of", lambda variant: ("novelty",))
    for kernel in KERNELS:
        arch = "sm_90" if "hopper" in kernel.backends else "gfx950"
        problem = example_problem(arch, "fp8", heads=13)  # refusals are cached, so like no other
        assert kernel.refusal(problem) == "it takes no novelty"


def _launch(problem):
    kernel, config = dispatch.choose(problem, None)
    return kernel.prepare(problem, config)


def test_the_launch_passes_what_the_kernel_takes():
    binary = _launch(example_problem("sm_90", "fp8", backend="portable")).binaries[0]
    annotations = binary.kernel.fn.__annotations__
    assert [type(a) for a in binary.stand_ins[:3]] == [Queries, Batch, Results]
    assert list(annotations.values())[:3] == [Queries, Batch, Results]
    assert list(annotations)[3:] == ["S", "return"] and len(binary.stand_ins) == 4


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("max_sms", [1, 7, 100])
def test_a_cap_on_the_sms_caps_the_programs(backend, max_sms):
    problem = example_problem("sm_90", "fp8", heads=128, backend=backend, max_sms=max_sms)
    plan = _launch(_sized(problem, 64, 8192)).plan
    assert max_sms // 2 <= (plan.grid if backend == "hopper" else plan).programs <= max_sms


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4", "v3.2"])
@pytest.mark.parametrize("heads", [8, 16, 40, 96, 128])
@pytest.mark.parametrize("max_sms", [None, 24])
@pytest.mark.parametrize("max_q_len", [1, 4, 512])
def test_warmup_covers_every_mixed_batch_with_two_kernels(kv_format, heads, max_sms, max_q_len):
    keywords = {"qo_indptr": torch.zeros(3).int(), "max_sms": max_sms}
    example = example_problem("sm_90", kv_format, "paged", heads, **keywords)
    warmed = compiling._binaries_of(compiling._choices_like(example, max_q_len, None)).keys()
    met = {
        binary
        for batch in (1, 33, 66, 1024)
        for kv_len in (1, 200, 1024, 2**20)
        for q_len in (*range(1, 18), 512)[:max_q_len]
        for binary in _launch(_sized(example, batch, kv_len, q_len)).binaries
    }
    assert met <= warmed and len(warmed) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "portable"])
def test_nothing_compiles_after_warmup(backend, monkeypatch):
    import triton

    case = make_case([500] * 33, "fp8", "paged", q_lens=[1] * 32 + [200], heads=12, page_size=32)
    tokens, slots = case.q[:, 0], ints([-1] * len(case.q))
    options = {**case.options, "backend": backend}
    mla_decode.warmup(
        case.q, case.cache, case.addressing, max_q_len=200, tokens=tokens, slots=slots, **options
    )
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    monkeypatch.setattr(launch, "cached_cubin", compiled.append)
    for first, chunk in (0, 1), (1, 17), (16, 40), (31, 2), (32, 200):
        q = case.q[first : 32 + chunk]
        options["qo_indptr"] = ints([0, *range(33 - first), len(q)])[1:]
        pages = mla_decode.BlockTable(
            case.addressing.table[first:, 1:], case.addressing.lengths[first:] - 40
        )
        mla_decode.write_cache(
            case.cache, tokens[first : first + chunk], slots[first : first + chunk]
        )
        assert mla_decode.decode(q, case.cache, pages, **options).isfinite().all()
    assert compiled == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"max_q_len": 0}, "max_q_len must be at least 1"), ({"slots": ints([0])}, "given together")],
)
def test_warmup_refuses(keywords, message):
    case = make_case([5])
    with pytest.raises(ValueError, match=message):
        mla_decode.warmup(case.q, case.cache, case.addressing, **keywords)
