"""Every kernel, the preferred first."""

from ..kernels.aiter import AiterKernel
from ..kernels.gfx950 import Gfx950Kernel
from ..kernels.interface import Kernel
from ..kernels.portable import PortableKernel
from ..kernels.pytorch import TorchKernel
from ..kernels.sm90.compute_bound import ComputeBoundKernel
from ..kernels.sm90.memory_bound import MemoryBoundKernel

_MEMORY_BOUND = MemoryBoundKernel()
KERNELS: tuple[Kernel, ...] = (
    AiterKernel(dynamic=False),
    AiterKernel(dynamic=True),
    ComputeBoundKernel(rival=_MEMORY_BOUND),
    _MEMORY_BOUND,
    Gfx950Kernel(),
    PortableKernel(),
    TorchKernel(),
)
BACKENDS = tuple(sorted({backend for kernel in KERNELS for backend in kernel.backends}))
