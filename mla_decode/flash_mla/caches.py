"""Which of our caches a tensor is, by FlashMLA's rules: its dtype, its width and `kv_format`."""

import sys
import warnings
from typing import NamedTuple

import torch

from ..formats.catalog import Cache
from ..formats.packed import PackedCache, packed_format
from ..formats.plain import DenseCache, Fp8Cache

# Of two layouts of one width, the first is meant unless `kv_format` names the other. FlashMLA lacks
# the last two, which the engines hold on ROCm.
_LAYOUTS = {
    "V32": "v3.2",
    "V4": "v4",
    "V41": "v4.1-fp8",
    "V41_FP4": "v4.1-fp4",
    "V32_NO_ROPE": "v3.2-no-rope",
    "MXFP4_NO_ROPE": "mxfp4-no-rope",
    "MXFP4_BF16_ROPE": "mxfp4-bf16-rope",
}
_WIDTHS = {kv_format: packed_format(layout).data_width for kv_format, layout in _LAYOUTS.items()}
_NVFP4_WIDTH = 352


class Hints(NamedTuple):
    """What a call says about its caches, besides the tensors themselves."""

    key_width: int
    kv_format: str | None
    use_legacy: bool
    schedule_in_tensors: bool


def _is_packed(data: torch.Tensor, hints: Hints) -> bool:
    return data.dtype.itemsize == 1 and data.shape[3] != hints.key_width


def _warn_of_older_vllm(name: str) -> None:
    """Nothing in the tensor tells its V4.1 pages from today's."""
    release = getattr(sys.modules.get("vllm"), "__version__", "")
    if release.startswith(("0.31.", "0.32.")):
        warnings.warn(
            f"vLLM {release} keeps a V4.1 cache's scales at the end of each page, but {name} is "
            "read with its scales in each token's row. If it is vLLM's, the result is wrong: "
            "use vLLM 0.33 or later",
            stacklevel=2,
        )


def _packed_cache(name: str, data: torch.Tensor, hints: Hints) -> PackedCache:
    fitting = [kv_format for kv_format, width in _WIDTHS.items() if width == data.shape[3]]
    if not fitting:
        if data.shape[3] == _NVFP4_WIDTH:
            raise ValueError(f"{name} has rows of 352 bytes: vLLM's nvfp4_ds_mla is not supported")
        raise ValueError(
            f"{name} has rows of {data.shape[3]} bytes, which is neither q's width, "
            f"{hints.key_width}, nor that of a packed format: {_WIDTHS}"
        )
    if hints.kv_format is not None and hints.kv_format in fitting:
        kv_format = hints.kv_format
    elif len(fitting) > 1 and hints.schedule_in_tensors and hints.kv_format is None:
        raise ValueError(
            f"kv_format must say which of {fitting} {name} is: with the schedule in tensors, "
            "SGLang and FlashMLA assume different ones"
        )
    else:
        kv_format = fitting[0]
    if hints.use_legacy and kv_format in ("V41", "V41_FP4"):
        raise ValueError(
            f"use_legacy=True says that {name}, in {kv_format}, keeps its scales at the end of "
            "each page, but only scales in each token's row are supported. In SGLang set "
            "SGLANG_DSV4_KV_LAYOUT to v4 or v41_new. For V3.2 without RoPE pass "
            "kv_format='V32_NO_ROPE'"
        )
    if kv_format in ("V41", "V41_FP4") and not torch.compiler.is_compiling():
        _warn_of_older_vllm(name)
    return PackedCache(data, _LAYOUTS[kv_format])  # only the tensor's dtype can name its codes


def first_cache(
    data: torch.Tensor, hints: Hints, is_fp8_kvcache: bool | None, descale_k: torch.Tensor | None
) -> Cache:
    """`data` is (pages, page_size, 1, width)."""
    packed, kv_format = _is_packed(data, hints), hints.kv_format
    if kv_format is not None:
        if not isinstance(kv_format, str) or kv_format not in _WIDTHS:
            raise ValueError(f"kv_format must be one of {tuple(_WIDTHS)}, not {kv_format!r}")
        if not packed or data.shape[3] != _WIDTHS[kv_format]:
            raise ValueError(
                f"kv_format {kv_format!r} has rows of {_WIDTHS[kv_format]} bytes, "
                f"but k_cache has rows of {data.shape[3]} {data.dtype}"
            )
    if data.dtype.itemsize == 1 and not packed:
        if descale_k is None:
            raise ValueError("descale_k must be given with a k_cache of plain fp8")
        return Fp8Cache(data, descale_k)
    if descale_k is not None:
        raise ValueError("descale_k is only for a k_cache of plain fp8, as wide as q")
    if packed:
        return _packed_cache("k_cache", data, hints)
    if is_fp8_kvcache:
        raise ValueError(f"is_fp8_kvcache is True, but k_cache is {data.dtype}")
    return DenseCache(data)


def second_cache(data: torch.Tensor, hints: Hints) -> Cache:
    if _is_packed(data, hints):
        return _packed_cache("extra_k_cache", data, hints)
    if data.dtype.itemsize == 1:
        raise ValueError("extra_k_cache cannot be plain fp8: no argument gives its scale")
    return DenseCache(data)
