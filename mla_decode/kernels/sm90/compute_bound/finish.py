"""What becomes of a consumer's accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Results
from ...common.combine import lay_out_partials, partial_row, store_stats
from ...common.output import finish_rows, load_sinks
from ...common.scheduler import Place, SplitGroup
from ...common.softmax import LOWEST
from ..pipeline import Pipeline
from ..ptx import sync_role
from .layouts import per_row, tokens_axis
from .softmax import Softmax, total_rows
from .stores import store_acc
from .values import scale_rows
from .warpgroups import meet


@gluon.jit
def add_set_aside(
    acc: gl.tuple, results: Results, softmax: Softmax, any_yet: gl.tensor, half: gl.tensor,
    S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Add what was set aside, and set the sum aside. With no splits, the partials have room."""
    AXIS: gl.constexpr = tokens_axis(S)
    layout: gl.constexpr = acc[0].type.layout
    length: gl.constexpr = acc[0].shape[AXIS]
    rows = gl.expand_dims(gl.arange(0, S.block_m, gl.SliceLayout(AXIS, layout)), AXIS)
    columns = gl.expand_dims(gl.arange(0, length, gl.SliceLayout(1 - AXIS, layout)), 1 - AXIS)
    # Each row's 256 values, then their offset.
    aside = results.scratch + ((2 * gl.program_id(0) + half) * S.block_m + rows) * 512
    offset, added = per_row(softmax.offset, acc[0], S), ()
    rescale = gl.exp2(gl.load(aside + 256, any_yet, LOWEST) - offset)
    for part in gl.static_range(len(acc)):
        values = aside + part * length + columns
        added += (acc[part] + rescale * gl.load(values, any_yet, 0.0),)
        gl.store(values, added[part])
    meet()  # every thread has read both offsets
    gl.store(aside + 256, offset)
    return added


@gluon.jit
def finish_split(
    results: Results, group: SplitGroup, place: Place, sums: gl.tensor, acc: gl.tuple,
    unit: gl.tensor, pipeline: Pipeline, softmax: Softmax, half: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """`unit` is the factor that the values lack."""
    row_max, row_sum = total_rows(sums, softmax, half, S)
    rows = gl.arange(0, S.block_m, row_sum.type.layout)
    wanted = (rows < group.rows) & (half == 0)
    if S.split and group.splits > 1:
        partials = lay_out_partials(results, S)
        first = partial_row(group, place.partition - group.first_partition, place, S)
        store_stats(partials, first + rows, wanted, row_max, row_sum)
        if S.kv.scale_place == "cache":
            acc = scale_rows(acc, unit)
        store_acc(results, partials.acc, first, group.rows, acc, pipeline, half, S)
    else:
        sinks = load_sinks(results, group.first_row + rows, S)
        inverse = finish_rows(results, group.first_row + rows, wanted, row_max, row_sum, sinks)
        softmax.factors.index(half).store(inverse * unit)
        sync_role()
        acc = scale_rows(acc, per_row(softmax.factors.index(half), acc[0], S))
        store_acc(results, None, group.first_row, group.rows, acc, pipeline, half, S)
