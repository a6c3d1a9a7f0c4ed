"""SGLang on a CPU: its Triton kernels run in the interpreter, and its GPU packages are mocked."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1")

import transformers  # before the mocks, so that it finds no torchvision


class MockedPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports these, which need a GPU build of torch. Attention uses neither."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sgl_kernel", "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


assert not transformers.utils.is_torchvision_available()  # it remembers the answer
sys.meta_path.append(MockedPackages())
