import pytest
import torch

from mla_decode.flash_mla import (
    decoding,
)


@pytest.fixture
def submitted(monkeypatch):
    """The `(operands, options)` that reach the dispatcher."""
    calls, submit = [], decoding.submit

    def record(operands, options, factors):
        # torch 2.11 cannot let the operands' tuple out of a graph.
        calls.append((None if torch.compiler.is_compiling() else operands, options))
        return submit(operands, options, factors)

    monkeypatch.setattr(decoding, "submit", record)
    return calls
