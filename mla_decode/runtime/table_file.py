"""Tuning tables as versioned JSON. The file's field names are its own, and never change.

A table has a `version`, a `device` with its `name`, `arch` and `cores`, and `entries`. Each has:

- a shape: `kv_format`, `heads`, `q_len`, `batch` and `kv_len`. Version 2 adds `key_width`,
  `extra_format` and `addressing`. An entry with no addressing serves any but "topk".
- the `backend` "aiter", with `splits`, which is its `max_split_per_batch`;
- or the `backend` "triton", with a `kernel`, its partitions as `workers`, and its tiling: `tile`
  (tokens), `rows`, `warps`, `stages`, `arithmetic` and, from version 2, `non_temporal`.
- `microseconds`. Of the entries that suit a call, the fastest wins.
"""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.device import Device
from ..formats.catalog import FORMATS
from ..kernels.interface import Config, Tiling
from ..problem.call import Shape
from .registry import KERNELS
from .tuning import Entry, Tuning

_NEWEST_VERSION = 2
# Version 2 adds these fields to an entry. Each is left out where it has this value.
_ADDED_IN_VERSION_2 = {
    "key_width": 576,
    "addressing": None,
    "extra_format": None,
    "non_temporal": False,
}


class TuningTable(Tuning):
    """What `mla-decode tune` found. Open one with `load`, and pass it as `table=`."""

    def __init__(self, device: Device, entries: Iterable[Entry]) -> None:
        super().__init__(device, entries)
        self._text = json.dumps(table_to_document(self), indent=1) + "\n"

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "TuningTable":
        """Raises ValueError if the file is damaged or comes from a later release."""
        try:
            table = table_from_document(json.loads(Path(path).expanduser().read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable tuning table: {error}") from None
        if retired := [
            entry.config for entry in table._entries if not is_offered(entry, table._device)
        ]:
            warnings.warn(
                f"{path}: skipping {len(retired)} of its entries, whose tilings this release does "
                f"not offer, such as {retired[0]}. Run `mla-decode tune` again.",
                stacklevel=2,
            )
        return table


def is_offered(entry: Entry, device: Device) -> bool:
    return any(kernel.adopt(entry.config, entry.shape.kv_format, device) for kernel in KERNELS)


def _entry_to_record(entry: Entry) -> dict[str, Any]:
    shape, (kernel, tiling, partitions) = entry.shape, entry.config
    record: dict[str, Any] = {
        "kv_format": shape.kv_format, "heads": shape.heads, "q_len": shape.q_len,
        "batch": shape.batch, "kv_len": shape.kv_len, "key_width": shape.key_width,
        "addressing": shape.addressing, "extra_format": shape.extra_format,
    }  # fmt: skip
    if tiling is None:
        record |= {"backend": kernel, "splits": partitions}
    else:
        record |= {
            "backend": "triton", "kernel": kernel, "tile": tiling.block_n, "rows": tiling.block_m,
            "warps": tiling.warps, "stages": tiling.stages, "arithmetic": tiling.arithmetic,
            "non_temporal": tiling.non_temporal, "workers": partitions,
        }  # fmt: skip
    record["microseconds"] = entry.microseconds
    return {
        name: value
        for name, value in record.items()
        if (name, value) not in _ADDED_IN_VERSION_2.items()
    }


def table_to_document(table: Tuning) -> dict[str, Any]:
    """In the oldest version that can say it: a reader of version 1 ignores fields that it lacks."""
    records = [_entry_to_record(entry) for entry in table._entries]
    version = 2 if any(record.keys() & _ADDED_IN_VERSION_2.keys() for record in records) else 1
    device = {"name": table._device.name, "arch": table._device.arch, "cores": table._device.sms}
    return {"version": version, "device": device, "entries": records}


def _field(record: object, name: str, kind: type, choices: Iterable[Any] | None = None) -> Any:
    if isinstance(record, dict) and name in _ADDED_IN_VERSION_2 and name not in record:
        return _ADDED_IN_VERSION_2[name]
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing from {record!r:.80}")
    value = record[name]
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{name!r} must be of type {kind.__name__}, not {value!r:.80}")
    if kind in (int, float) and not 0 < value < 2**31:
        raise ValueError(f"{name!r} must be above 0 and below 2^31, not {value!r}")
    if choices is not None and value not in choices:
        raise ValueError(f"{name!r} is the unknown {value!r:.80}")
    return value


def _entry_from_record(record: Any, version: int) -> Entry:
    if version == 1 and isinstance(record, dict):
        record = {name: record[name] for name in record if name not in _ADDED_IN_VERSION_2}
    formats = {cache_format.name for cache_format in FORMATS}
    shape = Shape(
        kv_format=_field(record, "kv_format", str, formats),
        **{name: _field(record, name, int) for name in ("heads", "q_len", "batch", "kv_len")},
        key_width=_field(record, "key_width", int),
        addressing=_field(record, "addressing", str, ("contiguous", "indices", "paged", "topk")),
        extra_format=_field(record, "extra_format", str, formats),
    )
    if _field(record, "backend", str, ("aiter", "triton")) == "aiter":
        config = Config("aiter", None, _field(record, "splits", int))
    else:
        powers_of_two = [2**power for power in range(12)]
        tiling = Tiling(
            block_n=_field(record, "tile", int, powers_of_two),
            block_m=_field(record, "rows", int, powers_of_two),
            warps=_field(record, "warps", int),
            stages=_field(record, "stages", int),
            arithmetic=_field(record, "arithmetic", str),
            non_temporal=_field(record, "non_temporal", bool),
        )
        config = Config(_field(record, "kernel", str), tiling, _field(record, "workers", int))
    return Entry(shape, config, _field(record, "microseconds", float))


def table_from_document(document: object) -> TuningTable:
    if (version := _field(document, "version", int)) > _NEWEST_VERSION:
        raise ValueError(f"it has version {version}; upgrade mla_decode to read it")
    held = _field(document, "device", dict)
    device = Device(
        _field(held, "name", str), _field(held, "arch", str), _field(held, "cores", int)
    )
    records = _field(document, "entries", list)
    return TuningTable(device, [_entry_from_record(record, version) for record in records])
