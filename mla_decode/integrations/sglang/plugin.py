"""The `sglang.srt.plugins` entry point. It adds a name, and loads no backend."""

import logging
from typing import Any

from ..requirements import Engine

SGLANG = Engine("SGLang", oldest="0.5.23", newest="1.0.1")
_NAME = "mla_decode"


def _create_backend(runner: Any) -> Any:
    import sglang

    with SGLANG.loading_backend(sglang.__version__):
        from .backend import Backend
    SGLANG.require_overrides(Backend)
    return Backend(runner)


def register() -> None:
    try:
        from sglang.srt.arg_groups import choices
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        register_attention_backend(_NAME)(_create_backend)
        choices.add_attention_backend_choices([_NAME])
        choices.add_deterministic_attention_backend_choices([_NAME])
        choices.add_radix_supported_deterministic_attention_backend_choices([_NAME])
    except Exception as error:  # one line, where SGLang would log a traceback
        logging.getLogger(__name__).warning(
            "mla_decode's backend is for %s, and could not be registered: %r", SGLANG.tested, error
        )
