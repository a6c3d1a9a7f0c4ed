"""The few facts about a device that choices depend on."""

import functools
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    name: str
    arch: str  # "sm_90", "gfx950", ...; or the device's type, if it is no GPU
    cores: int  # multiprocessors or compute units

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, device.type, 4)  # enough for Triton's interpreter to split
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Hardware(gpu.name, arch, gpu.multi_processor_count)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
