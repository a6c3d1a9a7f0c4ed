"""What must happen around the loading of a model, in a worker that was given one of our backends.

A backend's class is looked up too late for this: after the indexer is built, or on ROCm never.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from vllm.model_executor.model_loader import get_model_cls

from . import scoring
from .common import CommonImpl, logger
from .plugin import VLLM

_ROCM_ATTENTION = "vllm.models.deepseek_v32.amd.rocm"


def _our_layers(config: Any) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if isinstance(getattr(layer, "impl", None), CommonImpl)]


def load_model(load: Callable[..., None], config: Any, *arguments: Any, **keywords: Any) -> None:
    """`load` is the worker's own method."""
    backend = config.attention_config.backend.name
    rocm_model, is_to_score = None, False
    if backend == "MLA_DECODE_SPARSE":
        model_class = get_model_cls(config.model_config)  # this imports the modules changed below
        if scoring.is_rocm_v32(model_class):
            rocm_model = import_module(_ROCM_ATTENTION)
            # It names its backend. With none named, a layer takes the flag's.
            VLLM.replace(rocm_model, ROCMAiterMLASparseBackend=None)
        if is_to_score := scoring.should_score(config, model_class):
            scoring.vouch_for_deep_gemm()

    load(*arguments, **keywords)

    if not (layers := _our_layers(config)):
        logger.warning(
            "--attention-backend %s is ignored: none of this worker's layers took it. "
            "Some models name their own backend.",
            backend,
        )
        return
    for layer in layers:
        if rocm_model and isinstance(layer, rocm_model.DeepseekV32MLAAttention):
            VLLM.replace(layer, _fp8_kv=False)  # which only says whether to round q to fp8
    if is_to_score:
        scoring.take_over_scoring()
