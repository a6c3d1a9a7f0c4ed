"""The matrix that a layer's `kv_b_proj` applies now, if it is one.

Decoding from latents folds that matrix into the query and the output. But adapters, quantization
and offloading all make the module something other than its `weight`, and may change it between any
two steps. So unless it is a bare `Linear`, we learn what it does by calling it.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch

from .bounds import CheckedIndices

_SIGN_TOKENS = 4
_SAMPLE_TOKENS = 16
_LEAST_TOLERANCE = 2e-3  # above the rounding of fp16 and TF32
_INPUT_ROUNDING = 0.06  # a quantized module may round its input too: to fp8, by about 0.03
_LIBRARIES = ("bitsandbytes", "peft", "torch", "torchao", "transformers")


def is_quantized(module: torch.nn.Module) -> bool:
    return any(
        type(parameter) is not torch.nn.Parameter  # torchao's and bitsandbytes' are subclasses
        or not parameter.is_floating_point()
        or parameter.itemsize == 1
        for parameter in module.parameters()
    )


def _hooks(module: Any) -> list[Any]:
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
    for part in module.modules():
        tables += part._forward_pre_hooks, part._forward_hooks
    return [hook for table in tables for hook in table.values()]


def _is_library_hook(hook: Any) -> bool:
    """Pruning, profiling and tensor parallelism add such hooks, which treat all tokens alike."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers."))


def _is_library_module(module: Any) -> bool:
    """These libraries' layers and adapters take any number of tokens."""
    library = type(module).__module__.partition(".")[0]
    return library in _LIBRARIES and "forward" not in vars(module)


def is_bare_linear(module: Any) -> bool:
    """Whether the module applies its `weight`, and does nothing else."""
    if type(module) is not torch.nn.Linear or _hooks(module):
        return False
    forward: Any = module.forward
    if (  # a `device_map` wraps every module, but only to move its input
        getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
        and type(module._hf_hook).__name__ == "AlignDevicesHook"
    ):
        forward = module._old_forward
    return (
        getattr(forward, "__func__", None) is torch.nn.Linear.forward
        and forward.__self__ is module
        and type(module.weight) is torch.nn.Parameter
        and not module.weight.is_meta
        and module.bias is None
    )


def _probe(module: Any, latent: torch.Tensor) -> torch.Tensor:
    """The module's answer to an input that the stock model would never give it."""
    latent = latent.clone()  # it may work in place
    if all(map(_is_library_module, module.modules())):  # checks would slow each of their steps
        return module(latent)
    with CheckedIndices():
        return module(latent)


def _agree(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether every token's outputs do, by their relative L2 error."""
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _learn_matrix(module: Any, sample: torch.Tensor) -> torch.Tensor | None:
    """Every input has the batch's size, as a module may treat each sequence in its own way."""
    batch, _, _, width = sample.shape
    # Inputs of 0 and ±unit are in the latents' range, and quantizing rounds them all alike.
    unit = 2.0 ** math.floor(math.log2(float(sample.abs().max()) or 1))

    # The module's answer to the identity, whose rows the sequences share out, is its matrix.
    rows = torch.arange(batch * -(-width // batch), device=sample.device) % width
    identity = torch.eye(width, dtype=sample.dtype, device=sample.device)[rows] * unit
    answer = _probe(module, identity.view(batch, 1, -1, width))
    columns = answer.flatten(0, 2)[:width].float() / unit

    tolerance = max(torch.finfo(answer.dtype).eps, _LEAST_TOLERANCE)
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (_SIGN_TOKENS, width), generator=generator, device="cpu") * 2 - 1
    dense = (signs * unit).to(sample).repeat(batch, 1, 1, 1)
    if not _agree(dense.float() @ columns, _probe(module, dense).float(), tolerance):
        return None

    found, expected = sample.float() @ columns, _probe(module, sample).float()
    if is_quantized(module) and not _agree(found, expected, tolerance):
        # It rounds its input. Under a fixed scale it rounded `unit` too, which this undoes.
        gain = (found * expected).sum() / found.square().sum()
        columns, found, tolerance = columns * gain, found * gain, _INPUT_ROUNDING
        if _agree(found, expected, tolerance):
            warnings.warn(
                "kv_b_proj rounds its input. mla_decode applies its weights without that rounding, "
                "so its logits differ from the stock model's by about as much.",
                stacklevel=1,
            )
    return columns.T.to(answer.dtype).contiguous() if _agree(found, expected, tolerance) else None


class _Reading(NamedTuple):
    sample: torch.Tensor  # (batch, 1, tokens, latent width)
    answer: torch.Tensor  # while the module gives the sample this answer, it has not changed
    matrix: torch.Tensor | None

    def holds_for(self, module: Any, latent: torch.Tensor) -> bool:
        """This waits for the GPU."""
        return (
            len(self.sample) == len(latent)
            and (self.sample.dtype, self.sample.device) == (latent.dtype, latent.device)
            and torch.equal(_probe(module, self.sample), self.answer)
        )


class Projection:
    def __init__(self) -> None:
        self._reading: _Reading | None = None

    @torch.no_grad()
    def matrix(self, module: Any, latent: torch.Tensor) -> torch.Tensor | None:
        """(heads * (key + value width), latent width); or None, if no one matrix does its work.

        `latent` is the step's (batch, 1, count, latent width) input.
        """
        if is_bare_linear(module):
            self._reading = None
            return module.weight
        if not all(map(_is_library_hook, _hooks(module))):
            return None  # a hook may record the context, or edit one position that no sample has
        reading = self._reading
        try:
            if reading is None or not reading.holds_for(module, latent):
                sample = latent[:, :, -_SAMPLE_TOKENS:].nan_to_num(0, 0, 0)
                reading = _Reading(sample, _probe(module, sample), _learn_matrix(module, sample))
                # A sequence of zeros, as padding may be, would show no later change.
                self._reading = reading if sample.flatten(1).any(1).all() else None
        except (IndexError, RuntimeError, ValueError):
            return None  # it takes no input but the context itself
        return reading.matrix
