"""We read what vLLM's own writers for ROCm write. Without a GPU they run in Triton's interpreter.

The interpreter does not round to fp8 as a GPU does, so fp8 codes are compared by their values.
"""

import pytest
import torch
import vllm

import mla_decode as mla
from mla_decode import indexer
from mla_decode.reference import relative_error

pytestmark = [
    pytest.mark.skipif(vllm.__version__.startswith("0.33."), reason="it lacks these writers"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="each writer is for only some GPUs"),
]
FNUZ = torch.float8_e4m3fnuz
SLOTS = torch.randperm(64, generator=torch.Generator().manual_seed(0))


def _values(width):
    """(2 pages, 32, width), in blocks of many sizes."""
    generator = torch.Generator().manual_seed(1)
    sizes = torch.randint(-4, 5, (2, 32, width // 32), generator=generator).float().exp2()
    values = torch.randn(2, 32, width, generator=generator) * sizes.repeat_interleave(32, 2)
    return values.bfloat16()


def _tokens(values):
    return values.flatten(0, 1)[SLOTS]


def test_mxfp4_rows_are_equal_byte_for_byte():
    from vllm.v1.attention.ops.mxfp4_mla.store import store_mxfp4_mla

    values, theirs = _values(512), torch.zeros(2, 32, 272, dtype=torch.uint8)
    store_mxfp4_mla(_tokens(values), SLOTS, theirs)
    assert torch.equal(theirs, mla.quantize_packed(values, "mxfp4-no-rope").data)


def test_v4s_window_on_mi300():
    from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_kernel

    values, pages = _values(512), torch.zeros(2, 32 * 584, dtype=torch.uint8)
    quantize_and_insert_k_kernel[(64,)](
        _tokens(values), SLOTS, pages, 64, input_dim=512, fp8_dim=448, bf16_dim=64, scale_dim=8,
        quant_block=64, cache_block_size=32, token_data_size=576, block_stride=32 * 584,
        fp8_max=224.0, n_quant_blocks=8, use_fnuz=True,
    )  # fmt: skip
    ours = mla.quantize_packed(values, "v4", dtype=FNUZ).data.flatten(1)
    assert torch.equal(pages[:, 32 * 576 :], ours[:, 32 * 576 :]), "the scales"
    read = mla.dequantize(mla.PackedCache(pages.view(2, 32, 584), "v4", FNUZ))
    # The interpreter rounds a tiny negative value to -0, whose code in e4m3fnuz means NaN.
    assert (values[read.isnan()].abs() < 1e-3).all()
    assert relative_error(read.nan_to_num(0), values.double()) < 0.15  # as e4m3fn, it is near 1


def test_the_indexers_tiled_pages():
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import indexer_k_quant_and_cache_triton

    values, pages = _values(128), torch.zeros(2, 32, 132, dtype=torch.uint8)
    indexer_k_quant_and_cache_triton(_tokens(values), pages, SLOTS, 128, "ue8m0")
    q, weights = torch.ones(1, 16, 128).bfloat16().triu(), torch.ones(1, 16)
    where = mla.BlockTable(torch.tensor([[1, 0]]), torch.tensor([64]))
    expected = indexer.reference_scores(q, weights, indexer.IndexCache(values), where)
    found = indexer.scores(q, weights, indexer.IndexCache(pages, layout="tiled"), where)
    assert relative_error(found, expected) < 0.15
