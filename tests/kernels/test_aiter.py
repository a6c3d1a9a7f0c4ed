"""The aiter backend, against a model of aiter, and against aiter itself wherever it imports."""

import copy
import json
import random
import sys
import types
import warnings

import pytest
import torch

from mla_decode import (
    Contiguous,
    Fp8Cache,
    TuningTable,
    custom_kernel,
    decode,
    generate_input,
    quantize_fp8,
)
from mla_decode.kernels import fallback
from mla_decode.kernels.aiter import AiterKernel, launch, library
from mla_decode.kernels.aiter import plan as aiter_plan
from mla_decode.kernels.aiter.quantize_q import quantize_q, quantize_q_binary
from mla_decode.kernels.interface import Config
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from mla_decode.problem.call import Shape
from mla_decode.runtime.tuning import Entry
from mla_decode.tools import tune
from mla_decode.tools.cli import main
from mla_decode.tools.workload import Case, Workload
from tests.support import aiter_model
from tests.support.aiter_model import Violation
from tests.support.cases import (
    DEVICE,
    GPU,
    assert_rows_close,
    indptr,
    make_case,
    planting,
    task_answer,
)

FP8_LIMIT = 5e-2
CORES = [80, 228, 256, 304]


@pytest.fixture(autouse=True)
def _forget_aiter(monkeypatch):
    monkeypatch.setattr(launch, "AITER_PLANS", aiter_plan.PlanStore())
    monkeypatch.setattr(fallback, "WARNED_CAUSES", set())
    yield
    library.import_aiter.cache_clear()
    library.reducer_keywords.cache_clear()


@pytest.fixture
def install(monkeypatch, pretend):
    def install(generation="pinned", cores=256, arch="gfx950"):
        hardware = pretend(arch, cores, "model")
        model = aiter_model.Model(cores, hardware.fp8_dtype)
        model.module, ops = aiter_model.as_module(model, generation)
        model.hardware = hardware
        monkeypatch.setitem(sys.modules, "aiter", model.module)
        monkeypatch.setattr(torch.ops, "aiter", ops, raising=False)
        library.import_aiter.cache_clear()
        return model

    return install


@pytest.fixture(params=["pinned", "newest", "real"])
def fp8(request, install):
    """Puts one aiter or another in place, and gives the fp8 dtype that it reads."""
    if request.param != "real":
        return install(request.param).fp8
    if GPU.arch not in ("gfx950", "gfx942") or isinstance(library.import_aiter(), str):
        pytest.skip("needs aiter and an AMD GPU")
    return GPU.fp8_dtype


def task(batch, kv_len, dtype=torch.float8_e4m3fn, q_len=1, **options):
    q, kv_data, *rest = generate_input(batch, q_len, kv_len, formats=["bf16"], **options)
    cache = quantize_fp8(kv_data["bf16"], dtype=dtype)
    return q, {"fp8": (cache.data, cache.scale)}, *rest


def check(data, backend="aiter", limit=FP8_LIMIT, **options):
    out = custom_kernel(data, backend=backend, **options)
    assert_rows_close(out, task_answer(data, "fp8"), limit)
    return out


@pytest.mark.parametrize("shape", [*BENCHMARK_SHAPES, (4, 3000), (1, 1), (3, 17)], ids=str)
def test_accuracy(fp8, shape):
    if DEVICE.type == "cpu" and shape[0] * shape[1] > 2**15:
        pytest.skip("too large for a CPU; its plan is tested")
    check(task(*shape, fp8))


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_accuracy_on_other_devices(install, cores, arch):
    check(task(4, 3000, install("newest", cores, arch).fp8))


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("shape", [*BENCHMARK_SHAPES, (4, 3000), (300, 1024)], ids=str)
def test_plans_cover_every_token_and_reduce_only_splits(install, cores, shape):
    model, (batch, kv_len) = install(cores=cores), shape
    splits = aiter_plan.default_splits(batch, kv_len, cores)
    key = aiter_plan.PlanKey(batch, kv_len, splits, model.hardware, DEVICE)
    plan, needs_reducer = aiter_plan.PlanStore().plan_for(model.module, key, torch.ones(1))
    rows = plan.work_info[: plan.work_indptr[cores]]
    assert [*rows[:, 4].tolist(), batch * kv_len] == [0, *rows[:, 5].tolist()]
    assert needs_reducer == (len(rows) > batch)


@pytest.mark.parametrize("seed", range(12))
def test_any_count_that_a_competitor_types_gives_a_whole_plan(install, seed):
    model, draw = install(), random.Random(seed)
    (batch, kv_len), splits = draw.choice(BENCHMARK_SHAPES), round(256 ** draw.random())
    key = aiter_plan.PlanKey(batch, kv_len, splits, model.hardware, DEVICE)
    plan, needs_reducer = aiter_plan.PlanStore().plan_for(model.module, key, torch.ones(1))
    rows = plan.work_info[: plan.work_indptr[-1]]
    assert [*rows[:, 4].tolist(), batch * kv_len] == [0, *rows[:, 5].tolist()]
    assert needs_reducer == (len(rows) > batch)


def test_the_split_table_holds_on_256_cus():
    splits = [aiter_plan.default_splits(*shape, 256) for shape in BENCHMARK_SHAPES]
    assert splits == [16, 24, 8, 8, 4, 4, 1, 1]


def test_planted_tokens(fp8):
    positions = [0, 79, 80, 1023]
    kv_format = "fp8" if fp8 == torch.float8_e4m3fn else "fp8_fnuz"
    case = make_case([1024] * 4, kv_format, edit=planting(positions))
    lengths = Contiguous(case.addressing.kv_indptr, equal_length=1024)
    out = decode(case.q, case.cache, lengths, **case.options, backend="aiter")
    assert_rows_close(out, case.expected()[0], FP8_LIMIT)


@pytest.mark.parametrize("sm_scale", [0.07, 0.0, -0.04])
def test_any_softmax_scale(fp8, sm_scale):
    data = task(2, 100, fp8)
    data[4]["sm_scale"] = sm_scale
    check(data)


@pytest.mark.parametrize("gain", [0, 1e-4, 1e3])
def test_dynamic_scaling_for_q_outside_the_range_of_fp8(fp8, gain):
    data = task(2, 100, fp8)
    data[0].mul_(gain)
    data[4]["sm_scale"] /= gain or 1
    check(data, "aiter-dynamic")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_q_saturates_and_rounds_to_nearest(dtype):
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.bfloat16)
    q = every[~every.isnan()].repeat(2)[: 8 * 16 * 576].view(8, 16, 576)
    binary = quantize_q_binary(DEVICE, None, torch.int32, dtype, False)
    codes, scale = quantize_q(binary, q, 1.0, None, indptr([5] * 8), 5)
    largest = torch.finfo(dtype).max
    assert scale.item() == 1
    assert torch.equal(
        codes.view(dtype).float(), q.float().clamp(-largest, largest).to(dtype).float()
    )


def test_a_known_shape_is_not_planned_again_and_outputs_are_fresh(install):
    model, data = install(), task(4, 1024)
    first, second = check(data, None), check(data, None)
    assert model.calls == ["plan", "stage1", "reduce", "stage1", "reduce"]
    assert first.data_ptr() != second.data_ptr()


def test_the_reducer_is_skipped_where_nothing_is_split(install):
    model = install()
    check(task(3, 17))
    assert model.calls == ["plan", "stage1"]


def test_shapes_with_as_many_tokens_have_their_own_plans(fp8):
    for shape in (2, 600), (3, 400), (2, 500), (2, 600):
        check(task(*shape, fp8))


def test_a_full_store_keeps_its_plans_and_plans_others_afresh(install, monkeypatch):
    monkeypatch.setattr(aiter_plan, "_MOST_PLAN_BYTES", 20_000)
    model = install()
    for kv_len in (100, 200, 200, 100):
        check(task(2, kv_len))
    assert model.calls.count("plan") == 3


@pytest.mark.parametrize("which", [2, 3], ids=["qo_indptr", "kv_indptr"])
def test_a_false_claim_of_equal_lengths_is_loud(fp8, which):
    data = task(3, 100, fp8)
    check(data)
    data[which][1] -= 1
    assert custom_kernel(data, backend="aiter").isnan().all()


def test_a_task_with_spare_rows_in_its_cache(install):
    """Lengths 64 and 36 in 128 rows look like equal ones, to whoever does not read them."""
    model, data = install(), task(2, 64)
    data[3][2] = 100
    with pytest.raises(ValueError, match=r"batch_size \* kv_seq_len rows"):
        custom_kernel(data)
    check(data, None, limit=5e-3, check_indices=True)
    assert "stage1" not in model.calls


@pytest.mark.parametrize("qo_indptr", [None, [0, 1, 1], [0, 2, 2]])
def test_decode_is_exact_unless_aiter_is_named(install, qo_indptr):
    model, case = install(), make_case([64, 64], "fp8", q_gain=8)
    case.addressing = Contiguous(case.addressing.kv_indptr, equal_length=64)
    case.options["qo_indptr"] = qo_indptr and torch.tensor(qo_indptr, device=DEVICE)
    assert_rows_close(
        decode(case.q, case.cache, case.addressing, **case.options), case.expected()[0]
    )
    assert model.calls == []


def test_bench_and_tune_show_what_aiter_loses_behind_a_sink(install, tmp_path, capsys):
    install()
    assert main(["bench", "--shape", "1x2k", "--json", str(tmp_path / "out.json")]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["shapes"]
    assert (row["backend"], row["exact"]) == (
        "aiter",
        False,
    ) and "inexact" in capsys.readouterr().out
    assert row["errors"]["flat"] < 5e-2 < row["errors"]["sink"]
    assert (
        main(["tune", "--shape", "1x40", "--backend", "aiter", "-o", str(tmp_path / "t.json")]) == 0
    )
    assert "It is not exact: errors" in capsys.readouterr().out


def test_tune_races_aiter_against_both_exact_kernels(install):
    install()
    tried = tune.candidates(Workload(Case(2, 300), DEVICE).problem(), [])
    assert {config.kernel for _, config in tried} == {"aiter", "gfx950", "portable"}


def test_an_aiter_whose_planner_is_too_old(install):
    install()
    schema = torch._C.parse_schema("plan(Tensor seqlens_qo_indptr, Tensor seqlens_kv_indptr) -> ()")
    op = types.SimpleNamespace(default=types.SimpleNamespace(_schema=schema))
    torch.ops.aiter.get_mla_metadata_v1 = op
    with pytest.raises(ValueError, match="too old"):
        custom_kernel(task(2, 40), backend="aiter")
    with pytest.warns(UserWarning, match="too old"):
        check(task(2, 40), None, limit=5e-3)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: task(3, [70, 9, 30]), "equal lengths"),
        (lambda: task(3, [70, 0, 70]), "none empty"),
        (lambda: task(2, 40, heads=8), "16 heads"),
        (lambda: task(2, 40, q_len=2), "one query token"),
        (lambda: task(2, 40, torch.float8_e4m3fnuz), "cache in torch.float8_e4m3fn"),
        (lambda: (lambda q, *rest: (q.half(), *rest))(*task(2, 40)), "no fp16 q"),
    ],
)
def test_what_aiter_dislikes_goes_to_triton(install, make, reason):
    model, data = install(), make()
    with pytest.raises(ValueError, match=reason):
        custom_kernel(data, backend="aiter")
    check(data, None, limit=5e-3)
    assert model.calls == []


def test_a_cache_of_4_gib_is_refused(install):
    install()
    tokens = 2**32 // 576 + 1
    case = make_case([1], "fp8")
    cache = Fp8Cache(case.cache.data.new_empty((tokens, 576)), case.cache.scale)
    with pytest.raises(ValueError, match="4 GiB"):
        decode(case.q, cache, Contiguous(indptr([tokens]), tokens), sm_scale=1, backend="aiter")


@pytest.mark.parametrize("source", ["raise RuntimeError('no ROCm')", "unrelated = True"])
def test_an_unusable_aiter(install, monkeypatch, tmp_path, source):
    install()
    (tmp_path / "aiter.py").write_text(source)
    monkeypatch.delitem(sys.modules, "aiter")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"no ROCm|another project"):
        custom_kernel(task(2, 40), backend="aiter")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kv_len in 40, 9:
            check(task(2, kv_len), None, limit=5e-3)
    assert sum("cannot use its 'aiter' kernel" in str(said.message) for said in caught) == 1


@pytest.mark.parametrize("counted", [80, 304])
def test_buffers_sized_for_another_number_of_cus_are_refused(install, counted):
    install().cores = counted
    with pytest.raises(ValueError, match="CU_NUM"):
        custom_kernel(task(2, 40))


def test_a_table_sets_the_split_count(install):
    model = install()
    table = TuningTable(model.hardware, [Entry(Shape("fp8", 16, 1, 4, 1024), Config("aiter"), 9.0)])
    check(task(4, 1024), None, table=table)
    assert model.calls == ["plan", "stage1"]


def _rewire(module, name, change):
    """From now on the backend's calls of this function are first changed."""
    original = getattr(module, name)

    def rewired(*arguments, **keywords):
        call = types.SimpleNamespace(arguments=list(arguments), keywords=keywords)
        change(call)
        return original(*call.arguments, **call.keywords)

    setattr(module, name, rewired)


def both_planner_flags(module):
    flags = {"intra_batch_mode": True}
    _rewire(module, "get_mla_metadata_info_v1", lambda c: c.keywords.update(flags, num_kv_splits=8))
    _rewire(module, "get_mla_metadata_v1", lambda c: c.keywords.update(max_split_per_batch=8))


def pages_of_two(module):
    _rewire(module, "get_mla_metadata_v1", lambda call: call.keywords.update(page_size=2))


def buffers_in_the_order_of_their_sizes(module):
    _rewire(module, "get_mla_metadata_v1", lambda c: c.arguments.insert(7, c.arguments.pop(8)))


def positional_scales(module):
    def change(call):
        call.arguments += [call.keywords.pop("q_scale"), call.keywords.pop("kv_scale")]

    _rewire(module, "mla_decode_stage1_asm_fwd", change)


def reducer_always_skipped(module):
    module.mla_reduce_v1 = lambda *arguments, **keywords: None


@pytest.mark.parametrize(
    ("trap", "caught"),
    [
        (both_planner_flags, "overrun of work_info_set"),
        (pages_of_two, "page size"),
        (buffers_in_the_order_of_their_sizes, "swapped"),
        (positional_scales, "missing scale"),
        (reducer_always_skipped, "relative error nan"),
    ],
)
def test_the_model_catches_a_wrong_call(install, trap, caught):
    trap(install("newest").module)
    with pytest.raises((Violation, AssertionError), match=caught):
        check(task(4, 3000))


def test_the_model_catches_a_stale_plan(install, monkeypatch):
    install()
    check(task(2, 600))
    (stored,) = launch.AITER_PLANS._plans.values()
    monkeypatch.setattr(launch.AITER_PLANS, "plan_for", lambda *_: stored)
    with pytest.raises(Violation, match="stale plan"):
        check(task(3, 400))


def test_the_model_catches_a_freed_plan(install, monkeypatch):
    install()
    make_plan = aiter_plan._make_plan
    monkeypatch.setattr(aiter_plan, "_make_plan", lambda *a: copy.deepcopy(make_plan(*a)))
    with pytest.raises(Violation, match="freed"):
        check(task(2, 600))


@pytest.mark.parametrize(
    ("make", "caught"),
    [
        (lambda: task(2, 40, heads=32), "no kernel for this Q"),
        (lambda: task(2, 40, q_len=2), "stale plan"),
    ],
)
def test_the_model_catches_input_that_was_not_refused(install, monkeypatch, make, caught):
    install()
    monkeypatch.setattr(AiterKernel, "refusal", lambda kernel, problem: None)
    monkeypatch.setattr(
        launch, "quantize_q", lambda _, q, *rest: (q.to(torch.float8_e4m3fn), q.new_ones(1).float())
    )
    with pytest.raises(Violation, match=caught):
        check(make())


def test_the_model_catches_an_empty_sequence(install):
    def empty_the_second(call):
        call.arguments[1][2] = call.arguments[1][1]

    _rewire(install().module, "get_mla_metadata_v1", empty_the_second)
    with pytest.raises(Violation, match="empty sequence"):
        check(task(3, 1000))
