"""Tuning tables: what was fastest for each shape on one kind of device, as versioned JSON."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .config import LaunchConfig, Tiling, offered_tilings
from .formats import FORMAT_OF_DTYPE
from .hardware import Hardware
from .problem import Shape

TABLE_VERSION = 1


class Entry(NamedTuple):
    shape: Shape
    choice: LaunchConfig | int  # the Triton backend's configuration, or aiter's split count
    microseconds: float

    @property
    def backend(self) -> str:
        return "aiter" if isinstance(self.choice, int) else "triton"


class TuningTable:
    """What `mla-decode tune` found. Open one with `load`, and pass it as `table=`."""

    def __init__(self, hardware: Hardware, entries: Iterable[Entry]) -> None:
        self._hardware = hardware
        self._entries = tuple(sorted(entries, key=lambda entry: (entry.shape, entry.microseconds)))
        self._text = json.dumps(table_to_dict(self), indent=1) + "\n"

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "TuningTable":
        """Raises ValueError if the file is damaged or comes from a later release."""
        try:
            return table_from_dict(json.loads(Path(path).expanduser().read_bytes()))
        except ValueError as error:
            raise ValueError(f"{path} is not a usable tuning table: {error}") from None


def table_entries(table: TuningTable, hardware: Hardware) -> tuple[Entry, ...]:
    """The entries, each shape's fastest first, once it is clear that they are for this device."""
    if table._hardware != hardware:
        tuned, here = ("{} ({}, {} cores)".format(*h) for h in (table._hardware, hardware))
        raise ValueError(f"table was tuned on {tuned}, not {here}: run `mla-decode tune` here")
    return table._entries


def table_to_dict(table: TuningTable) -> dict[str, Any]:
    entries = []
    for entry in table._entries:
        fields = {**entry.shape._asdict(), "backend": entry.backend}
        if isinstance(entry.choice, int):
            fields["splits"] = entry.choice
        else:
            fields |= {**entry.choice.tiling._asdict(), "workers": entry.choice.workers}
        entries.append({**fields, "microseconds": entry.microseconds})
    return {"version": TABLE_VERSION, "device": table._hardware._asdict(), "entries": entries}


def _field(record: object, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing from {record!r:.80}")
    value = record[name]
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{name!r} must be of type {kind.__name__}, not {value!r:.80}")
    if kind in (int, float) and not 0 < value < 2**31:
        raise ValueError(f"{name!r} must be above 0 and below 2^31, not {value!r}")
    return value


def _record(record: object, kind: Any) -> Any:
    return kind(*(_field(record, name, type_) for name, type_ in kind.__annotations__.items()))


def _entry(record: object, hardware: Hardware) -> Entry:
    shape, backend = _record(record, Shape), _field(record, "backend", str)
    if shape.kv_format not in FORMAT_OF_DTYPE.values():
        raise ValueError(f"'kv_format' is the unknown {shape.kv_format!r}")
    if backend == "aiter":
        choice = _field(record, "splits", int)
    elif backend == "triton":
        choice = LaunchConfig(_record(record, Tiling), _field(record, "workers", int))
        if choice.tiling not in offered_tilings(shape.kv_format, hardware.arch):
            raise ValueError(f"{hardware.arch} has no {choice.tiling} for {shape.kv_format}")
    else:
        raise ValueError(f"'backend' is the unknown {backend!r}")
    return Entry(shape, choice, _field(record, "microseconds", float))


def table_from_dict(document: object) -> TuningTable:
    if (version := _field(document, "version", int)) != TABLE_VERSION:
        raise ValueError(f"it has version {version}; upgrade mla_decode to read it")
    hardware = _record(_field(document, "device", dict), Hardware)
    return TuningTable(hardware, [_entry(r, hardware) for r in _field(document, "entries", list)])
