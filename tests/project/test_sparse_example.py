import runpy
from pathlib import Path

import pytest

from tests.support.cases import DEVICE

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def test_the_sparse_layer_matches_transformers(monkeypatch):
    pytest.importorskip("transformers", "5.27")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "sparse_layer.py"))
    with DEVICE:
        errors = example["errors_by_run"]()
    assert errors["bf16"] < 8e-3 and errors["v3.2"] < 6e-2, errors
    assert errors["v3.2, selection ignored"] > 0.5, errors
