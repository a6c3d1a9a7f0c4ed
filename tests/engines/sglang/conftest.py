"""SGLang, offline. Without a GPU, its Triton kernels run in the interpreter."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

import torch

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
