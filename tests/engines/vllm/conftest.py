"""vLLM's CPU platform, on loopback and offline. These must be set before vLLM is imported."""

import importlib.metadata
import os

import torch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
)
if importlib.metadata.version("vllm").startswith("0.33."):
    os.environ.update(VLLM_USE_V2_MODEL_RUNNER="0")  # the model runner that later releases lack
if not torch.cuda.is_available():
    # vLLM's own Triton kernels run in the interpreter. It keeps Triton only if GPUs seem hidden.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
