"""What the tests of the dense and the sparse backend share."""

import collections
import unittest

import pytest
import torch

NAME = "mla_decode"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Call = collections.namedtuple("Call", "name arguments options")


class NeverSkip:
    """The kit skips a case whose backend fails to load."""

    def __getattr__(self, name):
        return getattr(unittest.TestCase(), name)

    def skipTest(self, reason):
        pytest.fail(reason)


def decodes(calls):
    return [call for call in calls if call.name == "decode"]


def relative_error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())
