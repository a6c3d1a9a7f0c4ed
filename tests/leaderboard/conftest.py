"""Imports the single file, with or without a model of an MI355X and its aiter."""

import importlib.util
import itertools
import sys

import pytest
import torch

from tests.support import aiter_model
from tests.support.cases import DEVICE


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a file's text, after each edit has replaced the first place that it matches."""
    numbers = itertools.count()

    def load(text, *edits):
        for old, new in edits:
            assert old in text
            text = text.replace(old, new, 1)
        (path := tmp_path / f"submission_{next(numbers)}.py").write_text(text, encoding="utf-8")
        found = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, importlib.util.module_from_spec(found))
        found.loader.exec_module(sys.modules[path.stem])
        return sys.modules[path.stem]

    return load


@pytest.fixture
def on_mi355x(monkeypatch):
    """Has a loaded file take the tests' device for an MI355X. Gives the model of its aiter."""

    def on_mi355x(submission, generation="pinned", name="AMD Instinct MI355X"):
        submission.KNOWN_DEVICES[DEVICE] = submission.Device(name, "gfx950", 256)
        model = aiter_model.Model()
        module, ops = aiter_model.as_module(model, generation)
        monkeypatch.setitem(sys.modules, "aiter", module)
        monkeypatch.setattr(torch.ops, "aiter", ops, raising=False)
        return model

    return on_mi355x
