"""The bound of docs/api.md, for every element, on inputs that are chosen to approach it.

Its terms follow from these roundings:

- 2^-6: four to bf16, of 2^-8 each: the weights, their sum, a split's partial result and the output.
- 2^-22 * n: fp32 sums over the tokens, which tensor cores truncate.
- 2^-11 * S: fp32 sums within a score, whose error shifts the weights.
- 2^-28 * n * M: fp16 weights that underflow. A row's largest is scaled to at least 2^5, however
  lazily its maximum is raised.
- 2^-25: the subnormals of an fp16 output.
- 2^-8 + 2^-7 * S: V3.2's codes times their scales, if those are no powers of two. Hopper's
  compute-bound kernel rounds them to fp16, as one tile serves it as both keys and values.
"""

import pytest
import torch

import mla_decode as mla
from tests.support.cases import DEVICE, Case, indptr, ints, make_cache, normal

HEADS = 16
SM_SCALE = 2.0**-4


def _peaked(seed):
    """A leader whose value is zero, ahead of one token by a margin that differs with the head."""
    q, keys = torch.zeros(HEADS, 576), torch.zeros(2, 576)
    q[:, 512], keys[0, 512] = 16 + 16 * torch.rand(HEADS, generator=_generator(seed)), 1
    keys[1, :512] = normal(512, seed=seed)
    return q, keys


def _cancelling(seed):
    """Pairs of opposite values whose weights are nearly equal, so the output is nearly zero."""
    q, keys = torch.zeros(HEADS, 576), normal(24, 576, seed=seed)
    q[:, 512:514] = normal(HEADS, 2, seed=seed + 1) / 4
    keys[12:, :512] = -keys[:12, :512]
    return q, keys


def _rising(seed):
    """Scores that climb by up to 30 nats, so that a row's maximum is raised again and again."""
    q, keys = torch.zeros(HEADS, 576), normal(150, 576, seed=seed)
    q[:, 512], keys[:, 512] = torch.linspace(4, 120, HEADS), torch.linspace(0, 4, 150)
    return q, keys


def _faint(seed):
    """A leader whose value is zero, 8 to 38 nats ahead, which is beyond the range of fp16."""
    q, keys = torch.zeros(HEADS, 576), normal(20, 576, seed=seed).abs()
    keys[:, 512:], keys[seed % 20] = 0, 0
    q[:, 512], keys[seed % 20, 512] = torch.linspace(32, 152, HEADS), 4
    return q, keys


def _large_products(seed):
    """Scores that are small differences of large products."""
    q, keys = normal(HEADS, 576, seed=seed) * 2, normal(20, 576, seed=seed + 1)
    q[:, 256:512], keys[:, 256:512] = -q[:, :256], keys[:, :256]
    return q, keys


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def error_bound(q, keys, sm_scale, out_dtype, inexact_scales=False):
    """For (heads, width) q and (tokens, width) keys in float64: of the output, and of the LSE."""
    sizes = keys[:, :512].abs()
    reach = sm_scale * q.norm(dim=1, keepdim=True) * keys.norm(dim=1).max()
    delta = 2**-6 + 2**-22 * len(keys) + 2**-11 * reach
    if inexact_scales:
        delta += 2**-8 + 2**-7 * reach
    mean = (q @ keys.T * sm_scale).softmax(1) @ sizes
    floor = 2**-28 * len(keys) * keys.abs().max() + (2**-25 if out_dtype == torch.float16 else 0)
    return delta.expm1() * mean + floor, delta[:, 0]


def _shares_of_the_bound(engine, kv_format, q_dtype, seed):
    """The largest error over its bound, for each kind of input."""
    kinds = _peaked, _cancelling, _rising, _faint, _large_products
    queries, sequences = zip(*(kind(seed) for kind in kinds), strict=True)
    lengths, inexact = [len(keys) for keys in sequences], kv_format == "v3.2"
    cache = make_cache(torch.cat(sequences), kv_format)
    where = mla.Contiguous(indptr(lengths))
    if inexact:  # as the engines write it: its scales are no powers of two
        cache.data[:, 512:528].view(torch.float32).mul_(1.0039)
        spans = torch.arange(sum(lengths)).split(lengths)
        where = mla.TopK(ints(torch.nn.utils.rnn.pad_sequence(spans, True, -1)))
    case = Case(torch.stack(queries).to(DEVICE, q_dtype), cache, where, {"sm_scale": SM_SCALE})
    found, expected = engine(case), case.expected()
    shares = {}
    for at, keys in enumerate(mla.dequantize(cache).double().split(lengths)):
        of_out, of_lse = error_bound(case.q[at].double(), keys, SM_SCALE, q_dtype, inexact)
        assert ((found[1][at] - expected[1][at]).abs() <= of_lse).all()
        errors = (found[0][at] - expected[0][at]).abs()
        assert (errors <= of_out).all(), kinds[at].__name__
        shares[kinds[at]] = (errors / of_out).nan_to_num().max().item()
    return shares


@pytest.mark.parametrize(
    ("kv_format", "q_dtype"),
    [
        ("bf16", torch.bfloat16),
        ("fp8", torch.bfloat16),
        ("fp16", torch.float16),
        ("mxfp4", torch.bfloat16),
        ("v3.2", torch.bfloat16),
    ],
    ids=str,
)
def test_every_element_is_within_the_bound(engine, kv_format, q_dtype):
    shares = _shares_of_the_bound(engine, kv_format, q_dtype, seed=len(kv_format))
    if kv_format == "bf16":  # or the bound would be too loose to catch anything
        assert shares[_peaked] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
def test_on_more_seeds(engine, kv_format):
    for seed in range(10, 12):
        _shares_of_the_bound(engine, kv_format, torch.bfloat16, seed)


def test_a_hidden_nan_stays_within_its_sequence(engine):
    """The stated limit: a weight of zero does not hide NaN from earlier query tokens."""
    values = normal(10, 576)
    values[4] = torch.nan  # the first sequence's last draft token
    q, where = normal(4, 2, 576).to(DEVICE).bfloat16(), mla.Contiguous(indptr([5, 5]))
    case = Case(q, make_cache(values, "bf16"), where, {"sm_scale": SM_SCALE})
    out, expected = engine(case)[0], case.expected()[0]
    assert (out[2:] - expected[2:]).norm() < 5e-3 * expected[2:].norm()
    assert out[1].isnan().all()
    assert (out[0].isnan() | ((out[0] - expected[0]).abs() < 0.05)).all()
