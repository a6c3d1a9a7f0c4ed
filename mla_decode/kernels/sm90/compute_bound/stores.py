"""From a consumer's accumulator to memory, 16 bytes to a thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Results
from ...common.output import out_pointers
from ...common.planes import join_planes
from ..pipeline import Pipeline
from ..planes import SHORTFALL, is_narrow, product_planes, swizzled
from ..ptx import sync_role
from .warpgroups import shifted

_BY_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _store_columns(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor,
    values: gl.tensor, first: gl.tensor, LOW: gl.constexpr, HIGH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """(block_m, any) values go to the columns from `first` on that lie from LOW up to HIGH."""
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, values.type.layout))[:, None]
    columns = first + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    if partials is None:
        starts = out_pointers(results, first_row + rows, S)
    else:
        starts = gl.multiple_of(partials + first_row * S.value_width, 16) + rows * S.value_width
    wanted = rows < count
    if S.kv.latent.width < 512:
        wanted &= (columns >= LOW) & (columns < HIGH)
    gl.store(starts + columns, values, wanted)


@gluon.jit
def _transposed_planes(
    acc: gl.tuple, pipeline: Pipeline, TYPE: gl.constexpr, half: gl.tensor, S: gl.constexpr
) -> tuple:
    """Each part as (block_m, 64). 16-bit values pass through where Q was, which transposes them."""
    C: gl.constexpr = S.kv.latent
    planes: gl.constexpr = product_planes(C, S)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 8 // planes], [4 // planes, 8 * planes], [4, 1], [1, 0]
    )
    q, parts, buffers = shifted(pipeline.latent.q, half, 512 // planes * S.block_m), (), ()
    for part in gl.static_range(4):
        values = acc[part]
        if C.block > 0:
            words = (4 * half + part) // planes * 64 + gl.arange(
                0, 64, gl.SliceLayout(1, values.type.layout)
            )
            values *= gl.where(words * planes < C.width, SHORTFALL, 1.0)[:, None]
        parts += (values.to(TYPE).permute([1, 0]),)
        buffers += (q.index(part % planes).slice(part // planes * 64, 64, 1),)
    if TYPE != gl.float32:
        for part in gl.static_range(4):
            buffers[part].store(parts[part].to(buffers[part].dtype, bitcast=True))
        sync_role()
        parts = ()
        for part in gl.static_range(4):
            parts += (buffers[part].load(layout).to(TYPE, bitcast=True),)
    return parts


@gluon.jit
def store_acc(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor, acc: gl.tuple,
    pipeline: Pipeline, half: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """To `partials`, or if that is None to the output."""
    C: gl.constexpr = S.kv.latent
    TYPE: gl.constexpr = (results.out if partials is None else partials).dtype.element_ty
    if is_narrow(S):
        parts = _transposed_planes(acc, pipeline, TYPE, half, S)
        for part in gl.static_range(0, 4, product_planes(C, S)):
            values = join_planes(parts[part : part + product_planes(C, S)])
            _store_columns(
                results, partials, first_row, count, values, 256 * half + 64 * part, 0, C.width, S
            )
        if C.width < 512 and half == 1:
            for plane in gl.static_range(2):
                _store_columns(
                    results, partials, first_row, count, parts[2 + plane],
                    C.width + 32 * plane - 32, C.width + 32 * plane, 512, S,
                )  # fmt: skip
    else:
        parts = gl.split(acc[0].to(TYPE).reshape([64, 2, 128]).permute([0, 2, 1]))
        for part in gl.static_range(2):
            values = parts[part]
            if TYPE != gl.float32:  # through where Q was
                buffer = pipeline.latent.q._reinterpret(TYPE, [2, 64, 128], swizzled(128)).index(
                    half
                )
                buffer.store(values)
                sync_role()
                values = buffer.load(_BY_LINES)
                sync_role()
            _store_columns(
                results, partials, first_row, count, values, 256 * half + 128 * part, 0, 512, S
            )
