"""What each vector instruction computes within a lane, as a table of NumPy functions."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import floats
from .wave import LANES


class Operation(NamedTuple):
    result: str  # a kind of value, such as "f32"; or "mask", for a bit in each lane
    sources: list[str]
    function: Callable


OPERATIONS = {}


def _define(name, kinds, signature, function):
    """`v_{name}_{kind}` for each of `kinds`. In "result <- sources", T stands for that kind."""
    for kind in kinds.split():
        result, _, *sources = signature.replace("T", kind).split()
        OPERATIONS[f"v_{name}_{kind}"] = Operation(result, sources, function)


def _same(value, *_):
    return value


def _amount(count, value):
    return (count & 8 * value.itemsize - 1).astype(value.dtype)


def _left(value, count):
    return value << _amount(count, value)


def _right(count, value):
    return value >> _amount(count, value)


def _low_24(value):
    return value << 8 >> 8


def _wide(value):
    return value.astype(f"{value.dtype.kind}8")


def _fused(a, b, c):
    return _wide(a) * b + c


def _flushed(value):
    return np.where(abs(value) < 2.0**-126, value * 0, value)


def _median(a, b, c):
    return np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))


def _bit_field(value, low, width):
    unused = 32 - (width & 31)
    return np.where(unused == 32, 0, value >> (low & 31) << unused >> unused)


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread a 16-bit word's sign, 12 is 0 and more is ff."""
    choices = np.empty((64, 14), np.uint8)
    choices[:, :4] = low.view(np.uint8).reshape(-1, 4)
    choices[:, 4:8] = high.view(np.uint8).reshape(-1, 4)
    choices[:, 8:12], choices[:, 12:] = (choices[:, 1:8:2] >> 7) * 255, (0, 255)
    picks = np.minimum(selectors.view(np.uint8).reshape(-1, 4), 13)
    return choices[LANES[:, None], picks].view(np.uint32)[:, 0]


def _has_class(value, classes):
    bits = value.view(np.uint32)
    size = np.searchsorted([1, 0x00800000, 0x7F800000], bits & 0x7FFFFFFF, "right")
    own = np.where(np.isnan(value), bits >> 22 & 1, np.where(bits >> 31, 5 - size, 6 + size))
    return classes >> own & 1 > 0


def _clipped_to(dtype):
    limits = np.iinfo(dtype)
    return lambda value: np.nan_to_num(_wide(value)).clip(limits.min, limits.max)


def _count_below(first_lane):
    below = (2 ** (LANES - first_lane).clip(0, 32) - 1).astype(np.uint32)
    return lambda mask, start: start + sum((mask & below) >> bit & 1 for bit in range(32))


def _leading_zeros(value):
    return np.where(value == 0, -1, 32 - np.frexp(value.astype(np.float64))[1])


_UNARY, _BINARY, _TERNARY = "T <- T", "T <- T T", "T <- T T T"
_ORDERED = "f32 f16 u32 i32 u16 i16"

_define("mov", "b32 b64", _UNARY, _same)
for _name in ("read", "write", "mov"):
    _define(f"accvgpr_{_name}", "b32", _UNARY, _same)
_define("pack_b32", "f16", "u32 <- u16 u16", lambda a, b: a | b.astype(np.uint32) << 16)

_define("add", "f32 f16 u32 i32 u16", _BINARY, np.add)
_define("sub", "f32 f16 u32 i32 u16", _BINARY, np.subtract)
_define("subrev", "f32 f16 u32 u16", _BINARY, lambda a, b: b - a)
_define("add3", "u32", _TERNARY, lambda a, b, c: a + b + c)
_define("mul", "f32 f16", _BINARY, np.multiply)
_define("mul_lo", "u32 u16", _BINARY, np.multiply)
_define("mul_hi", "u32 i32", _BINARY, lambda a, b: _wide(a) * b >> 32)
for _name in ("mad", "mad_legacy"):
    _define(_name, "u16", _TERNARY, lambda a, b, c: a * b + c)
for _sign in "ui":
    _kind, _narrow = f"{_sign}32", f"{_sign}24"
    _two = f"{_kind} <- {_kind} {_kind}"
    _define(f"mul_{_kind}", _narrow, _two, lambda a, b: _low_24(a) * _low_24(b))
    _define(f"mul_hi_{_kind}", _narrow, _two, lambda a, b: _wide(_low_24(a)) * _low_24(b) >> 32)
    _define(f"mad_{_kind}", _narrow, f"{_two} {_kind}", lambda a, b, c: _low_24(a) * _low_24(b) + c)
    _define(f"mad_{_sign}64", _kind, f"{_sign}64 <- T T {_sign}64", _fused)
for _name in ("fma", "fmac", "fmaak", "fmamk"):
    _define(_name, "f32 f16", _TERNARY, _fused)

_define("max", _ORDERED, _BINARY, np.fmax)
_define("min", _ORDERED, _BINARY, np.fmin)
_define("max3", _ORDERED, _TERNARY, lambda a, b, c: np.fmax(np.fmax(a, b), c))
_define("min3", _ORDERED, _TERNARY, lambda a, b, c: np.fmin(np.fmin(a, b), c))
_define("med3", _ORDERED, _TERNARY, _median)
_define("maximum3", "f32", _TERNARY, lambda a, b, c: np.maximum(np.maximum(a, b), c))
_define("minimum3", "f32", _TERNARY, lambda a, b, c: np.minimum(np.minimum(a, b), c))

_define("and", "b32", _BINARY, np.bitwise_and)
_define("or", "b32", _BINARY, np.bitwise_or)
_define("xor", "b32", _BINARY, np.bitwise_xor)
_define("xnor", "b32", _BINARY, lambda a, b: ~(a ^ b))
_define("not", "b32", _UNARY, np.invert)
_define("or3", "b32", _TERNARY, lambda a, b, c: a | b | c)
_define("and_or", "b32", _TERNARY, lambda a, b, c: a & b | c)
_define("xad", "u32", _TERNARY, lambda a, b, c: (a ^ b) + c)
_define("bfi", "b32", _TERNARY, lambda a, b, c: a & b | ~a & c)
_define("bfe", "u32 i32", _TERNARY, _bit_field)
_define("bfrev", "b32", _UNARY, lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)))
_define("ffbh", "u32", _UNARY, _leading_zeros)
_define("perm", "b32", _TERNARY, _permute_bytes)
_define("mbcnt_lo_u32", "b32", _BINARY, _count_below(0))
_define("mbcnt_hi_u32", "b32", _BINARY, _count_below(32))

_define("lshlrev", "b16 b32 b64", "T <- u32 T", lambda count, value: _left(value, count))
_define("lshrrev", "b16 b32 b64", "T <- u32 T", _right)
_define("ashrrev", "i16 i32 i64", "T <- u32 T", _right)
_define("lshl_add", "u32 u64", "T <- T u32 T", lambda a, count, c: _left(a, count) + c)
_define("lshl_or", "b32", _TERNARY, lambda a, count, c: _left(a, count) | c)
_define("add_lshl", "u32", _TERNARY, lambda a, b, count: _left(a + b, count))
_define("alignbit", "b32", _TERNARY, lambda a, b, count: (_wide(a) << 32 | b) >> (count & 31))

_define("exp", "f32", _UNARY, lambda a: _flushed(np.exp2(_wide(a))))
_define("log", "f32", _UNARY, lambda a: np.log2(_wide(_flushed(a))))
_define("rcp", "f32", _UNARY, lambda a: _flushed(1 / _flushed(a)))
_define("rcp_iflag", "f32", _UNARY, np.reciprocal)
_define("ldexp", "f32", "T <- T i32", np.ldexp)
for _name, _function in dict(trunc=np.trunc, floor=np.floor, ceil=np.ceil, rndne=np.rint).items():
    _define(_name, "f32", _UNARY, _function)
# A division's last step takes the quotient afresh, so the steps before it are not checked.
_define("div_scale", "f32", _TERNARY, _same)
_define("div_fmas", "f32", _TERNARY, _fused)
_define("div_fixup", "f32", _TERNARY, lambda _, denominator, numerator: numerator / denominator)

_define("cvt_f32", "f16 u32 i32", "f32 <- T", _same)
_define("cvt_f16", "f32 u16 i16", "f16 <- T", _same)
_define("cvt_u32", "f32", "u32 <- T", _clipped_to(np.uint32))
_define("cvt_i32", "f32", "i32 <- T", _clipped_to(np.int32))
_define("cvt_f32", "bf16", "f32 <- u16", floats.BF16.take)
for _byte in range(4):
    _define("cvt_f32", f"ubyte{_byte}", "f32 <- u32", lambda a, low=8 * _byte: a >> low & 255)
for _name, _to in dict(bf16=floats.to_bf16, f16=floats.to_fp16).items():
    _define(f"cvt_pk_{_name}", "f32", "u32 <- T T", lambda a, b, to=_to: to(a) | to(b) << 16)

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
for _name, _holds in _COMPARISONS.items():
    _define(f"cmp_{_name}", f"{_ORDERED} u64 i64", "mask <- T T", _holds)
_COMPARISONS |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
for _name, _holds in _COMPARISONS.items():
    _opposite = "u" if _name == "o" else f"n{_name}"
    _define(f"cmp_{_name}", "f32 f16", "mask <- T T", _holds)
    _define(f"cmp_{_opposite}", "f32 f16", "mask <- T T", lambda a, b, f=_holds: ~f(a, b))
_define("cmp_class", "f32", "mask <- T u32", _has_class)
