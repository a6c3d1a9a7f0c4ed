"""Compressed tokens, kept in a layer of transformers' own `DynamicCache`.

The layer's `keys` and `values` are views of the filled part of our buffers. So transformers crops,
reorders, repeats and copies them as it would its own, and we need only notice when they have moved.
"""

from dataclasses import dataclass
from typing import Any

import torch

import mla_decode

Cache = mla_decode.DenseCache | mla_decode.Fp8Cache | mla_decode.Mxfp4Cache | mla_decode.PackedCache

FORMATS = ("bf16", "fp16", "fp8", "mxfp4", "v3.2")
_GROWING_LAYERS = ("DynamicLayer", "DynamicIndexedLayer", "DynamicCompressedLayer")
_SPARE_TOKENS = 256  # the least room that a sequence is given to grow into
_LARGEST_PROMPT_CODE = 32  # of fp8's 240 or 448: later tokens may be 7 times the prompt's largest


@dataclass
class Storage:
    cache_format: str
    data: torch.Tensor  # (batch, 1, capacity, width or bytes)
    scales: torch.Tensor  # the same for MXFP4's scales; of width 0 in other formats
    fp8_scale: torch.Tensor

    @classmethod
    def for_prompt(cls, cache_format: str, latent: torch.Tensor, rope: torch.Tensor) -> "Storage":
        """Storage with no room yet, to suit these (batch, 1, tokens, width) tensors."""
        token = latent.new_zeros(1, 1, latent.shape[-1] + rope.shape[-1])
        scales = token.new_empty(1, 0, dtype=torch.uint8)
        fp8_scale = token.new_ones(1, dtype=torch.float32)
        if cache_format == "mxfp4":
            quantized = mla_decode.quantize_mxfp4(token)
            data, scales = quantized.data, quantized.scales
        elif cache_format == "v3.2":
            data = mla_decode.quantize_packed(token, "v3.2").data
        elif cache_format == "fp8":
            data = token.to(torch.uint8)
            largest = torch.cat([latent, rope], 3).detach().abs_().nan_to_num_(0, 0).amax().float()
            # With a power of two, a token's rounding does not depend on its batch mates.
            fp8_scale *= (largest.clamp(min=2**-20) / _LARGEST_PROMPT_CODE).log2().ceil().exp2()
        else:
            data = token.to(torch.float16 if cache_format == "fp16" else torch.bfloat16)
        data, scales = (
            part.new_empty(len(latent), 1, 0, part.shape[-1]) for part in (data, scales)
        )
        return cls(cache_format, data, scales, fp8_scale)

    @property
    def capacity(self) -> int:
        return self.data.shape[2]

    def as_cache(self) -> Cache:
        """Position p of sequence b is slot `b * capacity + p`."""
        rows = self.data.flatten(0, 2)
        if self.cache_format == "fp8":
            return mla_decode.Fp8Cache(rows, self.fp8_scale)
        if self.cache_format == "mxfp4":
            return mla_decode.Mxfp4Cache(rows, self.scales.flatten(0, 2))
        if self.cache_format == "v3.2":
            return mla_decode.PackedCache(rows[:, None], "v3.2")
        return mla_decode.DenseCache(rows)

    def move(self, data: torch.Tensor, scales: torch.Tensor, length: int) -> None:
        """Take new buffers that begin with these tokens, and hold `length` with room to spare."""
        capacity = -(-(length + max(length // 8, _SPARE_TOKENS)) // _SPARE_TOKENS) * _SPARE_TOKENS
        room = (0, 0, 0, capacity - data.shape[2])
        self.data, self.scales = (torch.nn.functional.pad(part, room) for part in (data, scales))


def _growing_layer(cache: Any, index: int) -> Any:
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if cache.offloading or type(layer).__name__ not in _GROWING_LAYERS:
        kind = "an offloaded cache" if cache.offloading else type(cache).__name__
        raise ValueError(
            f"mla_decode needs the default DynamicCache, not {kind} of {type(layer).__name__}; "
            "leave cache_implementation unset"
        )
    return layer


def make_room(
    cache: Any, index: int, cache_format: str, latent: torch.Tensor, rope: torch.Tensor
) -> tuple[Storage, Any]:
    """Lengthen layer `index` by these tokens, unwritten. Returns its storage, and the layer."""
    layer = _growing_layer(cache, index)
    past = layer.get_seq_length()
    length = past + latent.shape[2]
    if past == 0:
        empty = layer.mla_decode_storage = Storage.for_prompt(cache_format, latent, rope)
        layer.lazy_initialization(empty.data, empty.scales)
        layer.keys, layer.values = empty.data, empty.scales
    storage, keys = getattr(layer, "mla_decode_storage", None), layer.keys
    if storage is None or keys.shape[3] != storage.data.shape[3]:
        raise ValueError("the cache was filled without mla_decode; start a new one after enable()")
    if len(keys) != len(latent):
        raise ValueError(f"the cache holds {len(keys)} sequences, but the input {len(latent)}")

    in_place = keys.data_ptr() == storage.data.data_ptr() and keys.stride() == storage.data.stride()
    if not in_place or len(keys) != len(storage.data) or length > storage.capacity:
        storage.move(keys, layer.values, length)
    layer.keys, layer.values = storage.data[:, :, :length], storage.scales[:, :, :length]
    return storage, layer
