"""Runs `submission.py` as the leaderboard would, where the package cannot be imported.

Usage, in the folder that holds the file and `inputs.pt`: run_bundle.py [GENERATION_OF_AITER]
"""

import sys

import aiter_model
import interpreter
import torch

sys.modules["mla_decode"] = None
sys.path.insert(0, "")
interpreter.use_if_there_is_no_gpu()

import submission  # noqa: E402

model = aiter_model.Model()
if sys.argv[1:]:
    sys.modules["aiter"], torch.ops.aiter = aiter_model.as_module(model, sys.argv[1])
    submission.describe_device = lambda _: submission.Device("AMD Instinct MI355X", "gfx950", 256)
outputs = [submission.custom_kernel(data) for data in torch.load("inputs.pt")]
torch.save((outputs, model.calls), "outputs.pt")
