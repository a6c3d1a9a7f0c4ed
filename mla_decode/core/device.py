"""The few facts about a device that choices depend on."""

from typing import NamedTuple

import torch

# KiB of shared memory that one program can have. Every other GPU is taken to offer 64.
_SHARED_KIB = {
    "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227,
    "sm_103": 227, "sm_110": 227, "sm_120": 99, "sm_121": 99, "gfx950": 160,
}  # fmt: skip


class Device(NamedTuple):
    name: str
    arch: str  # "sm_90", "gfx950", ...; or the device's type, if it is no GPU
    sms: int  # NVIDIA's multiprocessors, or AMD's compute units

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith(("sm_", "gfx"))

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; otherwise 0."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.arch, 64)

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn


KNOWN_DEVICES: dict[torch.device, Device] = {}


def describe_device(device: torch.device) -> Device:
    if device not in KNOWN_DEVICES:
        found = Device(device.type, device.type, 4)  # enough for Triton's interpreter to split
        if device.type == "cuda":
            gpu, amd = torch.cuda.get_device_properties(device), torch.version.hip
            arch = gpu.gcnArchName.split(":")[0] if amd else f"sm_{gpu.major}{gpu.minor}"
            found = Device(gpu.name, arch, gpu.multi_processor_count)
        KNOWN_DEVICES[device] = found
    return KNOWN_DEVICES[device]


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
