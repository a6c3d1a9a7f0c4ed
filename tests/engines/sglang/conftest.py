"""SGLang, offline. Without a GPU, its Triton kernels run in the interpreter."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

import pytest
import torch
from common import Call

os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1")
if not torch.cuda.is_available():
    os.environ.update(TRITON_INTERPRET="1")


class MockedKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for `sgl_kernel`, which SGLang imports, and its attention does not use."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.append(MockedKernels())  # last, so that an installed one is found first


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Our calls of `warmup` and `decode`, on one rank with the plugins loaded."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_parallel

    import mla_decode  # only now, as Triton must not load before TRITON_INTERPRET is set

    def spy(name):
        function = getattr(mla_decode, name)

        def record(*arguments, **options):
            made.append(Call(name, arguments, options))
            return function(*arguments, **options)

        monkeypatch.setattr(mla_decode, name, record)

    made = []
    spy("warmup"), spy("decode")
    load_plugins()
    with get_parallel().override(attn_dcp_size=1, attn_dcp_rank=0):
        yield made


@pytest.fixture
def configure(monkeypatch):
    """Set server arguments, over those that the kit's runner sets."""
    from sglang.srt.runtime_context import get_context

    def set_arguments(**changes):
        kind = type(get_context())
        override = kind.override_server_args
        monkeypatch.setattr(
            kind, "override_server_args", lambda self, **given: override(self, **given | changes)
        )

    return set_arguments
