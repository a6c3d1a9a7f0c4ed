"""The portable kernel's matrix products: their orientation, their operand types, and Q.

On NVIDIA query rows are the rows of both products. On AMD tokens are, or each wave would repeat all
of QK, unless a packed cache has enough query rows for every wave.

On NVIDIA a narrow dense cache is read as 16-bit words, whose planes are unpacked right before each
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
from .panels import count_key_panels, is_packed, panel

WITHOUT_ASSEMBLY = tl.constexpr(INTERPRETED)


@triton.constexpr_function
def token_axis(spec: tl.constexpr) -> int:
    rows_for_each_wave = is_packed(spec.kv) and spec.plain.block_m >= 16 * spec.plain.warps
    return 0 if spec.plain.arch.startswith("gfx") and not rows_for_each_wave else 1


@triton.constexpr_function
def count_sums(spec: tl.constexpr) -> int:
    """Partial sums of a row's weights. On NVIDIA, V3.2's factors leave registers for fewer."""
    plain = spec.plain
    is_crowded = plain.arch.startswith("sm_") and plain.kv.latent.scale_encoding == "fp32"
    return 4 * plain.warps if is_crowded and plain.block_n >= 16 * plain.warps else plain.block_n


@triton.constexpr_function
def count_shares(spec: tl.constexpr) -> int:
    """Into how many parts AMD's waves can divide a panel. A product needs 16 columns."""
    return 4 if is_packed(spec.kv) or is_packed(spec.extra) else spec.plain.warps


@triton.constexpr_function
def divides_columns(columns: tl.constexpr, spec: tl.constexpr) -> bool:
    """Whether AMD's waves each score a share of a panel, for want of registers for all of Q.

    On gfx950 a share of 16 columns would take another matrix instruction than wider ones, and LLVM
    puts the two kinds too close on one accumulator.
    """
    plain = spec.plain
    crowded = plain.block_m > 16 or plain.kv.latent.scale_encoding == "fp32" or plain.extra
    divides = token_axis(spec) == 0 and (plain.arch.startswith("gfx1") or bool(crowded))
    narrowest = 32 if plain.arch == "gfx950" else 16
    return divides and columns.plain.width >= narrowest * count_shares(spec)


@triton.constexpr_function
def count_planes(section: tl.constexpr, spec: tl.constexpr) -> int:
    arch, width = spec.plain.arch, section.plain.width
    encoding, block = section.plain.encoding, section.plain.block
    if arch.startswith("gfx") or section.plain.is_packed or not spec.plain.cache_aligned:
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
def _load_q_panel(queries: Queries, split: Split, C: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    TOKENS: tl.constexpr = token_axis(S)
    rows = tl.arange(0, S.block_m)
    latent, rope = query_pointers(queries, split.first_row + rows, S)
    pointers = tl.expand_dims(rope if C.is_rope else latent, TOKENS)
    columns = tl.expand_dims(tl.arange(0, C.width) + C.column, 1 - TOKENS)
    return tl.load(pointers + columns, tl.expand_dims(rows < split.rows, TOKENS), 0.0)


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
    """The terms of each panel of the split's Q, and a (rows,) descale.

    For fp16 or fp8 operands each row is scaled into range. Its scores times the descale undo that.
    """
    TOKENS: tl.constexpr = token_axis(S)
    TYPE: tl.constexpr = operand_type(F.latent, S.arithmetic)
    panels, terms = (), ()
    for at in tl.static_range(count_key_panels(S)):
        panels += (_load_q_panel(queries, split, panel(at, F, S), S),)
    descale = tl.full([S.block_m], 1.0, tl.float32)
    if panels[0].dtype != TYPE and TYPE != tl.bfloat16:
        largest = tl.max(tl.abs(panels[0].to(tl.float32)), TOKENS)
        for at in tl.static_range(1, len(panels)):
            largest = tl.maximum(largest, tl.max(tl.abs(panels[at].to(tl.float32)), TOKENS))
        factor, descale = normalizer(largest, 7 if S.arithmetic == "native-fp8" else 14)
        panels = scale_all(panels, tl.expand_dims(factor, TOKENS))
    for at in tl.static_range(len(panels)):
        terms += (_to_terms(panels[at], panel(at, F, S), S),)
    return terms, descale


@triton.jit
def scale_all(tensors: tl.tuple, factor: tl.tensor) -> tuple:
    scaled = ()
    for at in tl.static_range(len(tensors)):
        scaled += (tensors[at] * factor,)
    return scaled
