"""Whole engines on a GPU, on loopback and offline. Each runs in a process of its own."""

import functools
import os

import pytest
import torch
from checkpoints import MODELS, Checkpoint

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Gives the checkpoint of a name in MODELS, which is made when it is first wanted."""
    if not torch.cuda.is_available():
        pytest.fail("these tests need a GPU")
    return functools.cache(lambda name: Checkpoint(tmp_path_factory.mktemp(name), **MODELS[name]))
