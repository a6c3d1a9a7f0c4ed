"""Compressed tokens, kept in a layer of transformers' own `DynamicCache`.

The layer's `keys` hold the codes and its `values` the scales, and the two say all there is to know.
So whatever crops, reorders, copies, joins or saves a stock cache's tensors does the same for ours.
They are views of longer buffers only so that a step need not copy the context.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

import mla_decode

Cache = mla_decode.DenseCache | mla_decode.Fp8Cache | mla_decode.Mxfp4Cache | mla_decode.PackedCache

FORMATS = ("bf16", "fp16", "fp8", "mxfp4", "v3.2")
_SPARE_TOKENS = 256  # the least room that a sequence is given to grow into
_LARGEST_FP8_CODE = 224  # within both encodings of fp8, which end at 240 and 448
_E8M0_BIAS = 127

# For each `keys` tensor that has never been extended, the buffers whose room lies behind it.
_UNUSED_ROOM = WeakIdKeyDictionary()


class Row(NamedTuple):
    """How one token appears in a cache layer."""

    dtype: torch.dtype  # of `keys`
    width: int  # of `keys`
    scale_bytes: int  # the width of `values`, which are E8M0 bytes


def rows_for(key_width: int) -> dict[str, Row]:
    """The formats that can hold keys of this width. No two of them look alike."""
    rows = {
        "bf16": Row(torch.bfloat16, key_width, 0),
        "fp16": Row(torch.float16, key_width, 0),
        "fp8": Row(torch.uint8, key_width, 1),
    }
    if key_width == 576:
        rows |= {"mxfp4": Row(torch.uint8, 288, 18), "v3.2": Row(torch.uint8, 656, 0)}
    return rows


def row_of(keys: torch.Tensor, values: torch.Tensor) -> Row | None:
    """None for expanded tokens, which have a row for each head."""
    return Row(keys.dtype, keys.shape[3], values.shape[3]) if keys.shape[1] == 1 else None


class _Buffers(NamedTuple):
    data: torch.Tensor  # (batch, 1, capacity, width or bytes)
    scales: torch.Tensor  # (batch, 1, capacity, scale bytes)
    length: int  # of the tokens in them


def _lengthen(keys: torch.Tensor, values: torch.Tensor, length: int) -> _Buffers:
    """Buffers that begin with these tokens and hold `length`: their own if possible, or new ones.

    A stock cache never overwrites a token, so room is used only once. After that it may belong to a
    shallow copy of the cache, or to a tensor that the user kept, even if this cache was cropped.
    """
    own = _UNUSED_ROOM.pop(keys, None)
    if (
        own is not None
        and length <= own.data.shape[2]
        and _is_start_of(keys, own.data, own.length)
        and _is_start_of(values, own.scales, own.length)
        and (torch.is_inference_mode_enabled() or not own.data.is_inference())
    ):
        return own._replace(length=length)
    capacity = -(-(length + max(length // 8, _SPARE_TOKENS)) // _SPARE_TOKENS) * _SPARE_TOKENS
    room = (0, 0, 0, capacity - keys.shape[2])
    data, scales = (torch.nn.functional.pad(part, room).contiguous() for part in (keys, values))
    return _Buffers(data, scales, length)


def _is_start_of(view: torch.Tensor, buffer: torch.Tensor, length: int) -> bool:
    found = view.data_ptr(), view.stride(), view.shape[:3]
    return found == (buffer.data_ptr(), buffer.stride(), (len(buffer), 1, length))


def _share_fp8_scale(
    keys: torch.Tensor, values: torch.Tensor, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Bring the stored tokens under one scale that also holds `tokens`. Returns its E8M0 byte too.

    The kernels take one scale for a cache. It is a power of two, so raising it changes no stored
    value but those that it makes subnormal. Choosing it waits for the GPU.
    """
    largest = tokens.detach().abs().nan_to_num_(0, 0).amax()
    stored = values.aminmax() if values.numel() else ()
    largest_value, *stored_range = torch.stack([largest, *stored]).tolist()
    needed = math.ceil(math.log2(max(largest_value, 2**-40) / _LARGEST_FP8_CODE)) + _E8M0_BIAS
    scale_byte = int(max([needed, *stored_range]))
    if stored_range and stored_range[0] != scale_byte:
        # The encodings' bytes scale alike. But the one for -0 means NaN in e4m3fnuz.
        codes = keys.view(torch.float8_e4m3fn).float() * (values.float() - scale_byte).exp2()
        keys = codes.to(torch.float8_e4m3fn).view(torch.uint8)
        keys.masked_fill_(keys == 0x80, 0)
        values = torch.full_like(values, scale_byte)
    return keys, values, scale_byte


class Room(NamedTuple):
    """A cache layer's tokens, and unwritten room for a step's."""

    cache: Cache  # position p of sequence b is slot `b * capacity + p`
    capacity: int
    keys: torch.Tensor  # what the layer is to hold, once the step's tokens are written
    values: torch.Tensor


def make_room(layer: Any, cache_format: str, latent: torch.Tensor, rope: torch.Tensor) -> Room:
    """Room for these (batch, 1, count, width) tokens. A layer that has any keeps their format."""
    rows = rows_for(latent.shape[3] + rope.shape[3])
    past = layer.get_seq_length()
    length = past + latent.shape[2]
    if past:
        keys, values = layer.keys, layer.values
        formats = {row: name for name, row in rows.items()}
        if (row := row_of(keys, values)) not in formats:
            raise ValueError(
                "the cache was filled without mla_decode, or converted to another dtype; "
                "start a new one after enable()"
            )
        cache_format = formats[row]
    else:
        row = rows[cache_format]
        keys = latent.new_empty(len(latent), 1, 0, row.width, dtype=row.dtype)
        values = latent.new_empty(len(latent), 1, 0, row.scale_bytes, dtype=torch.uint8)
    if len(keys) != len(latent):
        raise ValueError(f"the cache holds {len(keys)} sequences, but the input {len(latent)}")
    if keys.device != latent.device:
        raise ValueError(f"the cache is on {keys.device}, but its layer on {latent.device}")

    if cache_format == "fp8":
        keys, values, scale_byte = _share_fp8_scale(keys, values, torch.cat([latent, rope], 3))
    buffers = _lengthen(keys, values, length)

    data = buffers.data.flatten(0, 2)
    cache: Cache
    if cache_format == "fp8":
        buffers.scales[:, :, past:length] = scale_byte
        cache = mla_decode.Fp8Cache(data, 2.0 ** (scale_byte - _E8M0_BIAS))
    elif cache_format == "mxfp4":
        cache = mla_decode.Mxfp4Cache(data, buffers.scales.flatten(0, 2))
    elif cache_format == "v3.2":
        cache = mla_decode.PackedCache(data[:, None], "v3.2", torch.float8_e4m3fn)
    else:
        cache = mla_decode.DenseCache(data)
    keys, values = buffers.data[:, :, :length], buffers.scales[:, :, :length]
    _UNUSED_ROOM[keys] = buffers
    return Room(cache, buffers.data.shape[2], keys, values)
