"""The types of GPU MODE's `amd-mixed-mla` task. `custom_kernel` describes the tensors."""

from typing import Any, TypedDict

import torch

# q, kv_data, qo_indptr, kv_indptr, config
input_t = tuple[torch.Tensor, dict[str, Any], torch.Tensor, torch.Tensor, dict[str, Any]]
output_t = torch.Tensor


class TestSpec(TypedDict):
    batchsize: int
    qseqlen: int
    kvseqlen: int
    seed: int
