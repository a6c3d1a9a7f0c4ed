"""The `vllm.general_plugins` entry point. It adds two names, and loads no backend."""

import functools
import logging
from typing import Any

from ..requirements import Engine

VLLM = Engine("vLLM", oldest="0.33", newest="0.36")
_CLASS_OF_NAME = {"MLA_DECODE": "DenseBackend", "MLA_DECODE_SPARSE": "SparseBackend"}


def _vllm_version() -> str:
    import vllm

    return str(vllm.__version__)


def registered(name: str) -> Any:
    """The member of vLLM's enum of backends that has this name, added if need be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__name__}.{_CLASS_OF_NAME[name]}")
        # A spawned worker unpickles its configuration before it loads plugins.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (registered, (name,))
    return AttentionBackendEnum[name]


@functools.cache
def _watch_workers() -> None:
    """Plugins load before the flag is known. A worker that has another backend is left alone."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    VLLM.require_names(WorkerWrapperBase, "init_device")

    def init_device(wrapper: Any) -> None:
        vllms_init_device(wrapper)
        worker, config = wrapper.worker, wrapper.vllm_config
        if getattr(config.attention_config.backend, "name", None) in _CLASS_OF_NAME:
            with VLLM.loading_backend(_vllm_version()):
                from .loading import load_model
            VLLM.require_names(worker, "load_model")
            worker.load_model = functools.partial(load_model, worker.load_model, config)

    vllms_init_device, WorkerWrapperBase.init_device = WorkerWrapperBase.init_device, init_device


def register() -> None:
    try:
        for name in _CLASS_OF_NAME:
            registered(name)
        _watch_workers()
    except Exception as error:  # vLLM would not start, whichever backend was wanted
        logging.getLogger(__name__).warning(
            "mla_decode's backends are for %s, and could not be registered: %r", VLLM.tested, error
        )


def __getattr__(name: str) -> type:
    """vLLM looks a class up here once its backend is selected."""
    if name not in _CLASS_OF_NAME.values():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with VLLM.loading_backend(_vllm_version()):
        if name == "DenseBackend":
            from .dense import DenseBackend as Backend
        else:
            from .sparse import SparseBackend as Backend  # type: ignore[assignment]
        _watch_workers()  # if that failed in `register`, it is now an error
    VLLM.require_overrides(Backend, Backend.get_builder_cls(), Backend.get_impl_cls())
    return Backend
