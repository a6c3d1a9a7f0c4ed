"""From an accumulator to memory. It holds the latent values' planes, then any RoPE values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Results
from ...common.output import out_pointers
from ...common.planes import join_planes
from ..pipeline import Columns


@gluon.jit
def store_section(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor, acc: gl.tuple,
    columns: Columns, OFFSET: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Store `count` rows to `partials`, or if that is None to the output, from column OFFSET."""
    planes = ()
    for plane in gl.static_range(len(acc)):
        planes += (acc[plane].permute([1, 0]),)
    out_type: gl.constexpr = (results.out if partials is None else partials).dtype.element_ty
    if out_type != gl.float32:  # through where Q was, to fill 16-byte stores
        across: gl.constexpr = min(32, acc[0].shape[0] * len(acc) // 8)
        layout: gl.constexpr = gl.BlockedLayout(
            [1, 8 // len(acc)], [32 // across, across], [S.warps, 1], [1, 0]
        )
        for plane in gl.static_range(len(acc)):
            columns.q.index(plane).store(
                planes[plane].to(out_type).to(columns.q.dtype, bitcast=True)
            )
        planes = ()
        for plane in gl.static_range(len(acc)):
            planes += (columns.q.index(plane).load(layout).to(out_type, bitcast=True),)
    values = join_planes(planes)
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, values.type.layout))[:, None]
    places = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    if partials is None:
        starts = out_pointers(results, first_row + rows, S)
    else:
        starts = gl.multiple_of(partials + first_row * S.value_width, 16) + rows * S.value_width
    gl.store(starts + OFFSET + places, values, (rows < count) & (places < C.width))
