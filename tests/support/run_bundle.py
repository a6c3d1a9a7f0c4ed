"""Runs `submission.py` as the leaderboard would, where the package cannot be imported.

Usage: python -m tests.support.run_bundle FOLDER [GENERATION_OF_AITER]. FOLDER holds that file and
`inputs.pt`.
"""

import os
import sys

import torch

from devtools import interpreter
from tests.support import aiter_model

sys.modules["mla_decode"] = None
os.chdir(sys.argv[1])
sys.path.insert(0, sys.argv[1])
interpreter.use_if_there_is_no_gpu()

import submission  # noqa: E402

model = aiter_model.Model()
if sys.argv[2:]:
    sys.modules["aiter"], torch.ops.aiter = aiter_model.as_module(model, sys.argv[2])
    submission.describe_device = lambda _: submission.Device("AMD Instinct MI355X", "gfx950", 256)
outputs = [submission.custom_kernel(data) for data in torch.load("inputs.pt")]
torch.save((outputs, model.calls), "outputs.pt")
