"""The narrow floating-point formats: a table of each one's values, and rounding to it."""

import numpy as np


def _table(exponent_bits, mantissa_bits, bias):
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, fraction = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    magnitudes = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


FP4 = _table(2, 1, bias=1)
FP8 = {"gfx950": _table(4, 3, bias=7), "gfx942": _table(4, 3, bias=8)}
FP8["gfx950"][[0x7F, 0xFF]] = FP8["gfx942"][0x80] = np.nan
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)
BF16 = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
FP16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def to_fp16(values):
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


def to_fp8(values, arch, saturates):
    """To nearest even. What is too large becomes NaN, unless it is finite and `saturates`."""
    finite = FP8[arch][:128][np.isfinite(FP8[arch][:128])].astype(np.float64)
    steps, magnitudes = np.append(finite, 2 * finite[-1] - finite[-2]), abs(values)
    above = np.searchsorted(steps, magnitudes).clip(1, len(finite))
    excess = 2 * magnitudes - steps[above - 1] - steps[above]
    codes = above - ((excess < 0) | (excess == 0) & (above % 2 == 1))
    if saturates:
        codes = np.where(np.isfinite(values), np.minimum(codes, len(finite) - 1), codes)
    invalid, sign = np.isnan(values) | (codes == len(finite)), np.signbit(values) * 0x80
    if arch == "gfx942":  # no negative zero: that code is its NaN
        return np.where(invalid, 0x80, np.where(codes == 0, 0, codes | sign)).astype(np.uint32)
    return (np.where(invalid, 0x7F, codes) | sign).astype(np.uint32)
