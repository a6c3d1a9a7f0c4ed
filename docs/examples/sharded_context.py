"""One long context, its tokens sharded over ranks.

torchrun --standalone --nproc-per-node 2 docs/examples/sharded_context.py
"""

import os

import torch
import torch.distributed as dist

from mla_decode import Contiguous, DenseCache, decode, merge_shards


def attend(q: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    span = Contiguous(torch.tensor([0, len(tokens)], device=q.device))
    return decode(q, DenseCache(tokens), span, sm_scale=576**-0.5, return_lse=True)


def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)  # every rank makes the same input, so that each can check the result
    q = torch.randn(1, 16, 576).to(device, torch.bfloat16)
    context = torch.randn(20_001, 576).to(device, torch.bfloat16)

    out, lse = attend(q, context.tensor_split(dist.get_world_size())[dist.get_rank()])
    out, lse = merge_shards(gather(out), gather(lse))

    whole, whole_lse = attend(q, context)
    error = (out.float() - whole).norm() / whole.float().norm()
    print(f"rank {dist.get_rank()}: {error:.1e} from the unsharded result")
    dist.destroy_process_group()
    assert error < 5e-3 and torch.allclose(lse, whole_lse)


if __name__ == "__main__":
    main()
