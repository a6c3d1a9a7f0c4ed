"""The indexer's kernels compile for NVIDIA from sm_80 up. The emulator runs them for AMD."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from devtools.isa import figures_of
from devtools.offline import SMS, compile_for
from mla_decode import BlockTable, indexer
from mla_decode.api.writing import check_write
from mla_decode.core.device import KNOWN_DEVICES, Device
from mla_decode.indexer.caches import index_parts
from mla_decode.indexer.scoring import describe_operands, gather_operands
from mla_decode.kernels.triton_compat import TRITON_VERSION

pytestmark = pytest.mark.offline
FP8 = torch.float8_e4m3fn
ROOM = 1 if TRITON_VERSION == (3, 6) else 1.05  # later Tritons' loops are a little longer


def _compile(arch, form, q_len, q_dtype):
    """In the child: the figures of the scoring kernel, and its tiling."""
    from mla_decode.kernels.cache_write.kernel import write_binary
    from mla_decode.kernels.indexer.launch import default_tiling, scoring_binary

    device = KNOWN_DEVICES[torch.device("cpu")] = Device(arch, arch, SMS[arch])
    zeros = torch.zeros(q_len, dtype=torch.int32)
    pages = torch.zeros(9, 64, 132, dtype=torch.uint8)
    cache = {
        "pages": indexer.IndexCache(pages, layout="rows-e8m0" if arch == "sm_100" else "rows"),
        "rows": indexer.IndexCache(torch.zeros(99, 128, dtype=FP8), torch.zeros(99)),
        "plain": indexer.IndexCache(torch.zeros(9, 64, 128, dtype=q_dtype)),
    }[form]
    where = indexer.Spans(zeros, zeros) if form == "rows" else BlockTable(zeros[None], zeros[None])
    q, weights = torch.zeros(q_len, 64, 128, dtype=q_dtype), torch.zeros(q_len, 64)
    problem, _ = describe_operands(gather_operands(q, weights, cache, where), cache.layout)
    if q_len == 1:
        variant, _ = check_write(
            index_parts(*vars(cache).values()), torch.zeros(1, 128), None, zeros
        )
        compile_for(arch, write_binary(variant))
    return figures_of(compile_for(arch, scoring_binary(problem))), default_tiling(problem, device)


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("form", "q_len", "q_dtype"),
    [
        ("pages", 1, FP8),
        ("rows", 8, FP8),
        ("pages", 4, torch.bfloat16),
        ("plain", 2, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "arch",
    [
        "sm_80",
        "sm_90",
        *(pytest.param(a, marks=pytest.mark.every_target) for a in ("sm_89", "sm_100", "sm_120")),
    ],
)
def test_it_fits_and_loads_ahead(child, monkeypatch, arch, form, q_len, q_dtype):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    figures, tiling = child.submit(_compile, arch, form, q_len, q_dtype).result()
    assert figures.spills == 0
    assert figures.shared <= Device(arch, arch, 1).shared_bytes
    assert figures.loop["LDGSTS"] >= 4 and not figures.loop["LDG"]  # only asynchronous loads
    if (arch, q_dtype) == ("sm_90", FP8):
        assert tiling.programs_per_sm * figures.shared <= Device(arch, arch, 1).shared_bytes
        if tiling.early_launch:  # it waits first
            assert figures.listing.index("ACQBULK") < figures.listing.index("LDG")
        # Two instructions for each of a thread's products, and little else.
        assert figures.loop["QGMMA"] == 4 * tiling.products
        assert figures.loop.total() < (tiling.block_tokens * tiling.block_heads + 250) * ROOM
    if (arch, q_len) == ("sm_80", 1):  # no warp widens fp8 that another has widened
        assert figures.loop.total() < 700
