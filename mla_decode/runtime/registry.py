"""Every kernel, the preferred first."""

from ..kernels.aiter import AiterKernel
from ..kernels.gfx950 import Gfx950Kernel
from ..kernels.hopper import HopperKernel
from ..kernels.interface import Kernel
from ..kernels.portable import PortableKernel
from ..kernels.pytorch import TorchKernel

KERNELS: tuple[Kernel, ...] = (
    AiterKernel(dynamic=False),
    AiterKernel(dynamic=True),
    HopperKernel(),
    Gfx950Kernel(),
    PortableKernel(),
    TorchKernel(),
)
BACKENDS = tuple(sorted({backend for kernel in KERNELS for backend in kernel.backends}))
