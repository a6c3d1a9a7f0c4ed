"""The `sglang.srt.plugins` entry point. It adds a name, and loads a backend only when chosen."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from ..requirements import Engine

SGLANG = Engine("SGLang", oldest="0.5.23", newest="1.0.1")
NAME = "mla_decode"


def _create_dense_backend(runner: Any) -> Any:
    import sglang

    with SGLANG.loading_backend(sglang.__version__):
        from .dense import Backend
    SGLANG.require_overrides(Backend)
    return Backend(runner)


def _resolve_arguments(server_args: Any, sglangs_step: Callable[[Any], None]) -> None:
    """Runs in the launcher, in place of the step that sets each model's defaults."""
    import sglang

    flags = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
    if NAME not in [getattr(server_args, flag, None) for flag in flags]:
        sglangs_step(server_args)
        return
    with SGLANG.loading_backend(sglang.__version__):
        from .arguments import resolve
    resolve(server_args, sglangs_step, NAME)


def _serves_sparse_model() -> bool:
    try:
        from sglang.srt.runtime_context import get_exec

        return get_exec().kernel.dsa_decode_backend == NAME
    except (ImportError, AttributeError):  # a later SGLang must not fail those who never chose us
        return False


def _create_sparse_backend(sglangs_factory: Callable[[Any], Any], runner: Any) -> Any:
    """Runs in each worker, for the target model before any draft model."""
    import sglang

    if _serves_sparse_model():
        with SGLANG.loading_backend(sglang.__version__):
            from . import hooks, sparse

            SGLANG.require_overrides(sparse.SparseBackend)
            hooks.install()
    return sglangs_factory(runner)


def register() -> None:
    try:
        from sglang.srt.arg_groups import choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import (
            ATTENTION_BACKENDS,
            register_attention_backend,
        )

        register_attention_backend(NAME)(_create_dense_backend)
        choices.add_attention_backend_choices([NAME])
        choices.add_deterministic_attention_backend_choices([NAME])
        choices.add_radix_supported_deterministic_attention_backend_choices([NAME])

        sparse = functools.partial(_create_sparse_backend, ATTENTION_BACKENDS["dsa"])
        register_resolution_hook("handle_model_specific_adjustments")(_resolve_arguments)
        register_attention_backend("dsa")(sparse)
    except Exception as error:  # one line, where SGLang would log a traceback
        logging.getLogger(__name__).warning(
            "mla_decode's backend is for %s, and could not be registered: %r", SGLANG.tested, error
        )
