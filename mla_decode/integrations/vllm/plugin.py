"""The `vllm.general_plugins` entry point. It adds two names, and loads no backend."""

import logging
from typing import Any

from ..requirements import Engine

VLLM = Engine("vLLM", oldest="0.33", newest="0.36")
_CLASS_OF_NAME = {"MLA_DECODE": "DenseBackend", "MLA_DECODE_SPARSE": "SparseBackend"}


def registered(name: str) -> Any:
    """The member of vLLM's enum of backends that has this name, added if need be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__name__}.{_CLASS_OF_NAME[name]}")
        # A spawned worker unpickles its configuration before it loads plugins.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (registered, (name,))
    return AttentionBackendEnum[name]


def register() -> None:
    try:
        for name in _CLASS_OF_NAME:
            registered(name)
    except Exception as error:  # vLLM would not start, whichever backend was wanted
        logging.getLogger(__name__).warning(
            "mla_decode's backends are for %s, and could not be registered: %r", VLLM.tested, error
        )


def __getattr__(name: str) -> type:
    """vLLM looks a class up here once its backend is selected."""
    if name not in _CLASS_OF_NAME.values():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    with VLLM.loading_backend(vllm.__version__):
        if name == "DenseBackend":
            from .dense import DenseBackend as Backend
        else:
            from .sparse import SparseBackend as Backend  # type: ignore[assignment]
    VLLM.require_overrides(Backend, Backend.get_builder_cls(), Backend.get_impl_cls())
    return Backend
