"""All that is mocked to run vLLM's GPU wheel on a CPU. Each worker process imports this module."""

import cache_op  # noqa: F401
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu_worker import CPUWorker

import mla_decode

_library = torch.library.Library("_C", "FRAGMENT")


def _stand_in(schema):
    """The wheel has no C++ ops for CPUs."""

    def define(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


@_stand_in("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@_stand_in("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = table[requests, positions // size] * size + positions % size


@_stand_in("(Tensor logits) -> Tensor")
def greedy_argmax(logits):
    return logits.argmax(-1).view(-1)


def _select_as_on_a_gpu(selected, attn_selector_config, num_heads=None):
    """The CPU platform ignores --attention-backend."""
    options = attn_selector_config._asdict()
    reasons = selected.get_class().validate_configuration(
        device_capability=DeviceCapability(9, 0), **options
    )
    if reasons:
        raise ValueError(f"{selected} is not valid for this configuration: {reasons}")
    return selected.get_path()


CpuPlatform.get_attn_backend_cls = staticmethod(_select_as_on_a_gpu)


class Worker(CPUWorker):
    def watch_decode(self, scale_factor):
        """Record each call's heads and longest query from now on, and multiply its scale."""
        self.decode, self.calls = mla_decode.decode, []

        def decode(q, *arguments, sm_scale, **options):
            self.calls.append((q[0].shape[1], int(options["qo_indptr"].diff().max())))
            return self.decode(q, *arguments, sm_scale=sm_scale * scale_factor, **options)

        mla_decode.decode = decode

    def stop_watching(self):
        mla_decode.decode = self.decode
        return self.calls
