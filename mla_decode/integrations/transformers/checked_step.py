"""Check, on a layer's first prompt, that our attention gives what its own does.

The layer's forward runs once more, on a scratch cache, and is handed a `Context` as in a decode
step. We attend for the prompt's last few tokens, and compare the layer's output for them.
"""

import copy
from typing import Any

import torch
import transformers

import mla_decode

from .attention import Context, attend
from .bounds import CheckedIndices
from .call import Call
from .projection import Projection, is_quantized

_CHECKED_TOKENS = 8


class _CannotTell(Exception):
    """This call takes the layer's own attention anyway, so it shows nothing about ours."""


def _tolerance(layer: Any, dtype: torch.dtype, largest_score: float) -> float:
    """On a small trained model, rounding alone gives 0.001 in fp32 and 0.01 in bf16."""
    tolerance = 0.1 if dtype.itemsize < 4 else 0.01
    if is_quantized(layer):
        tolerance = 0.2  # it may round its activations to 8 bits too
    # A score that is off by d changes its weight by that share.
    return tolerance + largest_score * (2**-8 if dtype == torch.bfloat16 else 2**-11)


def _scratch_cache(cache: Any, index: int) -> Any:
    """An indexer writes to the cache too, so layer `index`, which is still empty, is copied."""
    scratch = copy.copy(cache)
    scratch.layers = list(cache.layers)
    if index < len(cache.layers):
        scratch.layers[index] = copy.deepcopy(cache.layers[index])
    return scratch


def _extend(cache: Any, index: int, latent: torch.Tensor, rope: torch.Tensor) -> Context:
    """In 16 bits and in PyTorch, whatever the user's format, so that no kernel is compiled."""
    cache_format = "bf16" if latent.dtype == torch.bfloat16 else "fp16"
    return Context.extend(cache, index, cache_format, (latent, rope), None, backend="torch")


def _require_plain_expansion(layer: Any, context: Context) -> torch.Tensor:
    """`expand_kv` must split `kv_b_proj`'s output among the heads, and append RoPE to each key.

    Returns the checked tokens' keys.
    """
    latent, rope = (part[:, :, -_CHECKED_TOKENS:] for part in (context.latent, context.rope))
    with CheckedIndices():
        keys, values = layer.expand_kv(latent, rope)
        projected = layer.kv_b_proj(latent)
    heads = projected[:, 0].unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    plain, plain_values = heads.tensor_split([keys.shape[3] - rope.shape[3]], 3)
    rope = rope.expand(-1, keys.shape[1], -1, -1).to(plain.dtype)
    found = torch.cat([keys, values], 3).float()
    expected = torch.cat([plain, rope, plain_values], 3).float()
    if (found - expected).norm() > 2e-3 * expected.norm():
        raise ValueError("its expand_kv does more than apply kv_b_proj")
    return keys


class CheckedStep(Call):
    """Run `try_ours` before the prompt's real call, and give that call's output to `passes`."""

    def __init__(self, layer: Any, projection: Projection, cache: Any) -> None:
        super().__init__(layer, projection, _scratch_cache(cache, layer.layer_idx), None)
        self._result: torch.Tensor | Exception = _CannotTell()
        self._sees_keys: Any = None  # (batch, checked tokens)
        self._keys: Any = None  # of the checked tokens
        self._largest_score = 0.0  # among them

    @torch.no_grad()
    def try_ours(self, arguments: Any, keywords: dict[str, Any], cache_keyword: str) -> None:
        try:
            output = self.run_forward(arguments, keywords, cache_keyword)
            if self._sees_keys is None:
                raise ValueError("it does not call expand_kv and an attention function")
            self._result = self._checked_rows(output)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # held back: bad input is for the real call to report
            self._result = error

    @torch.no_grad()
    def passes(self, output: Any) -> bool:
        """False if this prompt could not tell. Raises if the layer is not what we implement."""
        ours, name = self._result, type(self._target).__name__
        if isinstance(ours, _CannotTell):
            return False
        refusal = f"mla_decode does not implement the attention of {name}"
        if isinstance(ours, Exception):
            raise ValueError(f"{refusal}: in a checked step, {ours}") from ours
        expected = self._checked_rows(output)
        error = float((ours.float() - expected.float()).norm() / expected.float().norm())
        limit = _tolerance(self._target, expected.dtype, self._largest_score)
        if error > limit:
            raise ValueError(f"{refusal}: a checked step was off by {error:.2g} of its output")
        return error <= limit  # it is NaN if every token was padding

    def _checked_rows(self, output: Any) -> torch.Tensor:
        """Padding that sees no key is left out: each attention function gives it something else."""
        hidden = output[0] if isinstance(output, tuple) else output
        return hidden[:, -_CHECKED_TOKENS:][self._sees_keys.to(hidden.device)]

    def _update(self, keys: Any, values: Any, index: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        tokens = (keys.latent, keys.rope) if isinstance(keys, Context) else (keys, values)
        context = _extend(self._cache, index, *tokens)
        return context, context

    def expand_kv(self, latent: Any, rope: Any) -> tuple[Any, Any]:
        context = latent
        if not isinstance(latent, Context):  # the layer has yet to cache them, or never will
            context = _extend(transformers.DynamicCache(), 0, latent, rope)
        super().expand_kv(context, context)
        self._keys = _require_plain_expansion(self._target, context)
        return context, context

    def _expand_context(self, context: Context) -> tuple[Any, Any]:
        raise _CannotTell

    def _queries(self, query: torch.Tensor) -> int:
        return min(query.shape[2], _CHECKED_TOKENS)

    def _attend(
        self, query: torch.Tensor, context: Context, addressing: mla_decode.TopK, **options: Any
    ) -> torch.Tensor:
        self._sees_keys = (addressing.indices >= 0).any(1).view(len(query), -1)
        last = query[:, :, -_CHECKED_TOKENS:]
        scores = last.float() @ self._keys.float().mT * options["scaling"]
        self._largest_score = float(scores.nan_to_num(0).abs().max())
        out = attend(last, context, self._matrix, addressing, **options, backend="torch")
        return torch.nn.functional.pad(out, (0, 0, 0, 0, query.shape[2] - last.shape[2], 0))
