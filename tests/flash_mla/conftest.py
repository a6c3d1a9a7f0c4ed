import pytest
import torch

from mla_decode.flash_mla import (
    decoding,
)
from mla_decode.problem.call import Options


@pytest.fixture
def submitted(monkeypatch):
    """The `(operands, options)` that reach the dispatcher."""
    calls, submit = [], decoding.submit

    def record(operands, options, factors):
        if torch.compiler.is_compiling():  # torch 2.11 lets no tuple out of a graph that it fills
            calls.append((None, Options("", "", batch_invariant=options.batch_invariant)))
        else:
            calls.append((operands, options))
        return submit(operands, options, factors)

    monkeypatch.setattr(decoding, "submit", record)
    return calls
