"""What was fastest for some shapes on one kind of device. `table_file` stores it."""

from collections.abc import Iterable
from typing import NamedTuple

from ..core.device import Device
from ..kernels.interface import Config
from ..problem.call import Shape
from ..problem.describe import Problem


class Entry(NamedTuple):
    shape: Shape
    config: Config
    microseconds: float


class Tuning:
    def __init__(self, device: Device, entries: Iterable[Entry]) -> None:
        self._device = device
        self._entries = tuple(sorted(entries, key=lambda e: (e.shape[:6], e.microseconds)))


def entries_for(table: Tuning, device: Device) -> tuple[Entry, ...]:
    if table._device != device:
        tuned, here = ("{} ({}, {} cores)".format(*d) for d in (table._device, device))
        raise ValueError(f"table was tuned on {tuned}, not {here}: run `mla-decode tune` here")
    return table._entries


def tuned_configs(table: Tuning, problem: Problem) -> list[Config]:
    """The fastest first, and those for this very addressing before those for any."""
    entries, shape = entries_for(table, problem.variant.device), problem.shape
    if problem.variant.batch_invariant:
        return []
    shapes = [shape] if shape.addressing == "topk" else [shape, shape._replace(addressing=None)]
    return [entry.config for key in shapes for entry in entries if entry.shape == key]
