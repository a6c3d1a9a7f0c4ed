"""The portable kernel's matrix products: their orientation, their operand types, and Q.

On AMD tokens are the rows of both products, or each wave would repeat all of QK. On NVIDIA query
rows are.

On NVIDIA a narrow cache is read as 16-bit words, whose planes are unpacked right before each
product. Q and the accumulator are kept in planes to match.
"""

import triton
import triton.language as tl

from ..common.arguments import Queries
from ..common.planes import split_planes
from ..common.scheduler import Split
from ..common.slots import query_pointers
from ..common.softmax import normalizer
from ..triton_compat import INTERPRETED

WITHOUT_ASSEMBLY = tl.constexpr(INTERPRETED)


@triton.constexpr_function
def token_axis(spec: tl.constexpr) -> int:
    arch = spec.plain.arch
    return 0 if arch.startswith("gfx") else 1


@triton.constexpr_function
def divides_columns(spec: tl.constexpr) -> bool:
    """Whether AMD's waves each score a part of the columns, for want of registers for all of Q."""
    plain = spec.plain
    crowded = plain.block_m > 16 or plain.kv.latent.scale_encoding == "fp32" or plain.extra
    return plain.arch.startswith("gfx1") or (plain.arch.startswith("gfx") and bool(crowded))


@triton.constexpr_function
def count_planes(section: tl.constexpr, spec: tl.constexpr) -> int:
    arch, width = spec.plain.arch, section.plain.width
    encoding, block = section.plain.encoding, section.plain.block
    if arch.startswith("gfx") or not spec.plain.cache_aligned:
        planes = 1
    elif encoding == "e2m1":
        planes = 4
    else:
        planes = 2 if encoding.startswith("e4m3") and not block else 1
    return planes if width >= 16 * planes else 1


@triton.constexpr_function
def operand_type(section: tl.constexpr, arithmetic: str) -> tl.dtype:
    if arithmetic == "native-fp8":
        return tl.float8e4nv
    return tl.bfloat16 if section.plain.encoding == "bf16" or section.plain.block else tl.float16


@triton.jit
def product(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if WITHOUT_ASSEMBLY:  # the interpreter would multiply the bit patterns of bf16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, addend)


@triton.jit
def _load_q_section(
    rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    TOKENS: tl.constexpr = token_axis(S)
    columns = tl.expand_dims(tl.arange(0, triton.next_power_of_2(C.width)), 1 - TOKENS)
    wanted = tl.expand_dims(wanted, TOKENS) & (columns < C.width)
    return tl.load(tl.expand_dims(rows, TOKENS) + columns, wanted, 0.0)


@triton.jit
def _to_terms(q: tl.tensor, C: tl.constexpr, S: tl.constexpr) -> tuple:
    """Terms that add up to `q`, each a tuple of planes."""
    high = q.to(operand_type(C, S.arithmetic))
    terms = (split_planes(high, count_planes(C, S)),)
    if q.dtype == tl.float16 and high.dtype == tl.bfloat16:  # 11 bits take two terms of 8
        low = (q.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        terms += (split_planes(low, count_planes(C, S)),)
    return terms


@triton.jit
def load_q(queries: Queries, split: Split, F: tl.constexpr, S: tl.constexpr) -> tuple:
    """The split's Q as terms of its latent part and of its RoPE part, and a (rows,) descale.

    For fp16 or fp8 operands each row is scaled into range. Its scores times the descale undo that.
    """
    TOKENS: tl.constexpr = token_axis(S)
    TYPE: tl.constexpr = operand_type(F.latent, S.arithmetic)
    rows = tl.arange(0, S.block_m)
    latent, rope_rows = query_pointers(queries, split.first_row + rows, S)
    latent = _load_q_section(latent, rows < split.rows, F.latent, S)
    rope = latent
    if F.rope is not None:
        rope = _load_q_section(rope_rows, rows < split.rows, F.rope, S)
    descale = tl.full([S.block_m], 1.0, tl.float32)
    if latent.dtype != TYPE and TYPE != tl.bfloat16:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(latent), TOKENS), tl.max(tl.abs(rope), TOKENS))
        factor, descale = normalizer(largest, 7 if S.arithmetic == "native-fp8" else 14)
        latent, rope = (
            latent * tl.expand_dims(factor, TOKENS),
            rope * tl.expand_dims(factor, TOKENS),
        )
    if F.rope is not None:
        rope = _to_terms(rope, F.rope, S)
    return _to_terms(latent, F.latent, S), rope, descale
