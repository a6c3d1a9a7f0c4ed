"""Runs `submission.py` as the leaderboard would, where the package cannot be imported.

Usage: python -m tests.support.run_bundle FOLDER. FOLDER holds that file and `inputs.pt`.
"""

import os
import sys

import torch

from devtools import interpreter

sys.modules["mla_decode"] = None
os.chdir(sys.argv[1])
sys.path.insert(0, sys.argv[1])
interpreter.use_if_there_is_no_gpu()

from submission import custom_kernel  # noqa: E402

torch.save([custom_kernel(data) for data in torch.load("inputs.pt")], "outputs.pt")
