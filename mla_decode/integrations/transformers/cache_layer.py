"""Which layers of a transformers cache we can fill, and how a filled one refuses a stock model."""

import functools
from typing import Any

import torch
import transformers

from .index_storage import drop_empty_rows
from .storage import Room, row_of


def growing_layer(cache: Any, index: int) -> Any:
    """Layer `index` of `cache`, which must be of a kind that only appends tokens."""
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    appends = type(layer).update in (transformers.DynamicLayer.update, _guarded_update)
    if cache.offloading or not appends:
        kind = "an offloaded cache" if cache.offloading else type(cache).__name__
        raise ValueError(
            f"mla_decode needs the default DynamicCache, not {kind} of {type(layer).__name__}; "
            "leave cache_implementation unset"
        )
    return layer


def commit(layer: Any, room: Room) -> None:
    """Lengthen the layer by the tokens that have been written into `room`."""
    if not layer.is_initialized:
        layer.lazy_initialization(room.keys, room.values)
    layer_class: Any = type(layer)
    if layer_class.update is not _guarded_update:
        layer.__class__ = _guarded(layer_class)
    layer.keys, layer.values = room.keys, room.values


@functools.cache
def _guarded(stock_class: type) -> type:
    """A subclass whose `update`, which we never call, refuses to mix other tokens with ours."""
    members = {
        "update": _guarded_update,
        # pickle could not find this class by its name.
        "__reduce_ex__": lambda layer, protocol: (_new_guarded_layer, (stock_class,), vars(layer)),
        "_layer_type": None,  # or transformers would build its new caches from this class
    }
    return type(stock_class.__name__, (stock_class,), members)


def _new_guarded_layer(stock_class: type) -> Any:
    return object.__new__(_guarded(stock_class))


def _guarded_update(
    layer: Any, keys: torch.Tensor, values: torch.Tensor, *arguments: Any, **keywords: Any
) -> Any:
    if layer.get_seq_length() == 0:
        layer.lazy_initialization(keys, values)
        drop_empty_rows(layer)
    elif row_of(keys, values) != row_of(layer.keys, layer.values):
        raise ValueError(
            "the cache was filled by mla_decode, and this model is not enabled; "
            "call enable() on it, or start a new cache"
        )
    return transformers.DynamicLayer.update(layer, keys, values, *arguments, **keywords)
