"""Runs a grid: one workgroup at a time, and within it one wave at a time from barrier to barrier.

That is the greatest skew that barriers allow, so a missing one shows in some order of the waves.
"""

import itertools
import random

import numpy as np

from . import memory
from .wave import LANES, WORD, Wave

ORDERS = "shuffled", "forward", "backward"  # "shuffled" draws a new order at every barrier
# Pointers that precede the arguments' pointer in the scalar registers, if the kernel asks for them.
_EARLIER_POINTERS = "user_sgpr_dispatch_ptr", "user_sgpr_queue_ptr"


def _in_order(items, order, generator):
    if order == "shuffled":
        return generator.sample(items, len(items))
    return {"forward": items, "backward": items[::-1]}[order]


def _start_waves(descriptor, group, waves, lds_bytes, global_memory, arguments_address):
    """At the listing's first line, from where it loads the arguments that a GPU would preload."""
    lds = memory.poisoned("LDS", descriptor["group_segment_fixed_size"] + lds_bytes)
    private = descriptor["private_segment_fixed_size"]
    pointer = 2 * sum(descriptor[name] for name in _EARLIER_POINTERS)
    wanted = [descriptor[f"system_sgpr_workgroup_id_{axis}"] for axis in "xyz"]
    ids, first_id = list(itertools.compress(group, wanted)), descriptor["user_sgpr_count"]
    for number in range(waves):
        wave = Wave(global_memory, lds, (memory.poisoned("scratch", 64 * private), private))
        wave.sgprs[pointer : pointer + 2] = arguments_address & WORD, arguments_address >> 32
        wave.sgprs[first_id : first_id + len(ids)] = ids
        wave.vgprs[0] = 64 * number + LANES
        yield wave


def run_grid(program, grid, waves, lds_bytes, arguments, tensors, order, trace=None):
    """`arguments` is a tensor of bytes. `trace` receives what the grid's first wave executes."""
    global_memory, generator = memory.of_tensors([arguments, *tensors]), random.Random(0)
    setting = waves, lds_bytes, global_memory, arguments.data_ptr()
    for group in _in_order(list(itertools.product(*map(range, grid))), order, generator):
        running = list(_start_waves(program.listing.descriptor, group, *setting))
        traced = None if any(group) else running[0]
        with np.errstate(all="ignore"):
            while running := [wave for wave in running if not wave.ended]:
                for wave in _in_order(running, order, generator):
                    program.run(wave, trace if wave is traced else None)
