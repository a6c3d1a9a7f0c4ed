"""What we replace in a worker that serves a sparse model, through SGLang's `HookRegistry`."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import scores
from .sparse import SparseBackend

_ATTENTION = {
    # Draft models build their backends from this name, and not through the registry of backends.
    "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend": SparseBackend,
    # This asks whether FlashInfer attends, and insists on it for GLM-5's fp8 cache on sm_120.
    "sglang.kernels.ops.attention.flash_mla_sm120._validate_flashinfer_sparse_mla_backend": (
        lambda **_: False
    ),
}


@functools.cache
def _replace(target: str, replacement: Callable[..., Any]) -> None:
    """The registry only logs a hook that fails, and skips a target that is hooked already."""
    try:
        original = pkgutil.resolve_name(target)
    except AttributeError as error:
        raise ImportError(f"there is no {target}") from error
    HookRegistry.register(target, replacement, HookType.REPLACE)
    HookRegistry.apply_hooks()
    if pkgutil.resolve_name(target) is original:
        raise RuntimeError(
            f"mla_decode could not replace {target}. If another plugin hooks it, leave that one "
            "out of SGLANG_PLUGINS, or select another attention backend."
        )


def install() -> None:
    replacements = _ATTENTION | (scores.REPLACEMENTS if scores.are_ours() else {})
    for target, replacement in replacements.items():
        _replace(target, replacement)
