"""The indexer's quantizer and writer."""

import pytest
import torch

from mla_decode import indexer
from tests.indexer.cases import ON_EMULATOR, dtype_named
from tests.support.cases import DEVICE, ints, normal


@pytest.mark.parametrize(("arch", "largest"), [("sm_90", 448), ("gfx942", 224)])
def test_a_keys_scale_is_the_least_power_of_two_that_fits_it(pretend, arch, largest):
    if DEVICE.type == "cpu":
        pretend(arch)
    elif torch.finfo(dtype_named("fp8")).max // 32 * 32 != largest:
        pytest.skip("the other kind of GPU")
    values = (normal(10, 128) * (8 * normal(10, 1, seed=1)).exp2()).to(DEVICE)
    values[0] = largest
    rows = indexer.quantize(values)
    scales = (values.double().abs().amax(1) / largest).log2().ceil().exp2().float()
    assert torch.equal(rows.scales, scales) and rows.data.dtype == dtype_named("fp8")
    assert torch.equal(rows.data.float(), (values / scales[:, None]).to(rows.data.dtype).float())

    pages = indexer.quantize(values.view(5, 2, 1, 128))
    parts = [part.view(torch.uint8).view(5, -1) for part in (rows.data, rows.scales)]
    assert pages.data.shape == (5, 2, 1, 132) and pages.scales is None
    assert torch.equal(pages.data.flatten(1), torch.cat(parts, 1))


@pytest.mark.parametrize("backend", ["torch", "triton", ON_EMULATOR])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on the key with inf
@pytest.mark.parametrize("form", ["pages", "rows", "plain"])
def test_written_bytes_equal_those_of_pytorch(backend, form):
    def make(values):
        if form == "plain":
            return indexer.IndexCache(values.bfloat16())
        cache = indexer.quantize(values.view(14, 128) if form == "rows" else values)
        indexer.write_cache(cache, values.view(14, 128), ints(range(14)), backend="torch")
        return cache

    values, tokens = normal(2, 7, 128).to(DEVICE), normal(6, 128, seed=1).to(DEVICE) * 1e4
    tokens[1], tokens[2, 5] = 0, torch.inf
    cache, slots = make(values), [13, 0, 7, 6, -1, 14]
    indexer.write_cache(cache, tokens, ints(slots), backend=backend.replace("emulated", "triton"))
    values.view(14, 128)[slots[:4]] = tokens[:4]
    for written, wanted in zip(vars(cache).values(), vars(make(values)).values(), strict=True):
        assert not torch.is_tensor(wanted) or torch.equal(
            written.view(torch.uint8), wanted.view(torch.uint8)
        )


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 1, 4, 128), None),
        ((2, 4, 1, 1, 128), None),
        ((2, 0, 128), None),
        ((2, 8, 128), "tiled"),
    ],
    ids=str,
)
def test_values_that_make_no_pages_are_named(shape, layout):
    with pytest.raises(ValueError, match=r"^values must have shape"):
        indexer.quantize(torch.zeros(shape, device=DEVICE), layout=layout)


def test_one_scale_may_have_any_stride():
    keys, scales = normal(1, 128).to(DEVICE), torch.zeros(1, 3, device=DEVICE)[:, 1]
    wanted = indexer.quantize(keys)
    indexer.write_cache(indexer.IndexCache(wanted.data.clone(), scales), keys, ints([0]))
    assert torch.equal(scales, wanted.scales)


@pytest.mark.parametrize("shape", [(4, 128), (2, 2, 128)], ids=["rows", "pages"])
@pytest.mark.parametrize("slots", [[], [-1, 4]], ids=["none", "padding"])
def test_a_write_that_keeps_no_key_changes_nothing(shape, slots):
    values = normal(*shape).to(DEVICE)
    cache, tokens = indexer.quantize(values), values.view(4, 128)[: len(slots)]
    indexer.write_cache(cache, -tokens, ints(slots), backend="torch")
    assert torch.equal(*(c.data.view(torch.uint8) for c in (cache, indexer.quantize(values))))
    assert not len(indexer.quantize(values[:0]).data)
