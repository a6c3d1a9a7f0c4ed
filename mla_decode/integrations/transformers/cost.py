"""Measure what a cache format costs a model's predictions."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from .forward import cache_keyword
from .switch import build_forwards, install, remove

_PROMPT_TOKENS = 2  # a prompt never reads the cache, so it is the shortest that checks the layers
_STEP_TOKENS = 64


@dataclass(frozen=True)
class CacheCost:
    perplexity: float  # with the cache format
    stock_perplexity: float
    agreement: float  # the share of positions at which both models rank the same token first


def _require_token_ids(input_ids: Any) -> None:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        found = input_ids.dtype if isinstance(input_ids, torch.Tensor) else type(input_ids).__name__
        raise TypeError(
            "input_ids must be a tensor of token ids, as in "
            f"tokenizer(text, return_tensors='pt').input_ids, not {found}"
        )
    if input_ids.dim() != 2 or not len(input_ids) or input_ids.shape[1] < _PROMPT_TOKENS + 2:
        raise ValueError(
            f"input_ids must be (sequences, {_PROMPT_TOKENS + 2} or more tokens), "
            f"not {tuple(input_ids.shape)}"
        )


def _predict(model: Any, tokens: torch.Tensor, cache: dict[Any, Any]) -> torch.Tensor:
    """(count, vocabulary) logits for one sequence's next tokens. `cache` is under its keyword."""
    output = model(input_ids=tokens[None], use_cache=True, return_dict=True, **cache)
    if getattr(output, "logits", None) is None:
        raise TypeError(f"model must have a language-model head, unlike {type(model).__name__}")
    return output.logits[0].float()


@torch.no_grad()
def measure_cache_format(model: Any, input_ids: torch.Tensor, *, cache_format: str) -> CacheCost:
    """Predict a text from a cache in `cache_format`, and from the stock model's, and compare.

    A loss from one call of the model cannot show this, as a prompt never reads the cache. Here the
    text is fed in steps, which do. The model is left as it was, enabled or not.

    Args:
        model: a causal language model that `enable` takes, in eval mode.
        input_ids: (sequences, tokens), without padding. Each sequence starts a new cache.
        cache_format: as for `enable`.

    Returns:
        An object with `perplexity`, `stock_perplexity` and `agreement`: the share of positions at
        which both rank the same token first. They cover every token but each sequence's first.
    """
    forwards = build_forwards(model, cache_format)
    _require_token_ids(input_ids)
    if any(forward.layer.training for forward in forwards):
        raise ValueError("model is in training mode; call model.eval() first")
    vocabulary = model.config.get_text_config().vocab_size
    if input_ids.min() < 0 or input_ids.max() >= vocabulary:
        raise ValueError(f"input_ids must be within the model's vocabulary of {vocabulary} tokens")

    keyword = cache_keyword(forwards[0].layer)
    predictions = input_ids.shape[1] - 1
    starts = list(range(_PROMPT_TOKENS, predictions, _STEP_TOKENS))
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")  # in the order of `CacheCost`
    device = "cpu" if model.device.type == "meta" else model.device  # its start is offloaded
    installed = remove(model)
    try:
        for ids in input_ids.to(device, torch.int64):
            cache, stock_cache = (
                {keyword: transformers.DynamicCache(config=model.config)} for _ in range(2)
            )
            steps = zip(ids[:-1].tensor_split(starts), ids[1:].tensor_split(starts), strict=True)
            # The two take turns, so that only one step's logits are ever held.
            for tokens, targets in steps:
                stock = _predict(model, tokens, stock_cache)
                install(forwards)
                ours = _predict(model, tokens, cache)
                remove(model)
                losses = [
                    torch.nn.functional.cross_entropy(
                        logits, targets.to(logits.device), reduction="sum"
                    )
                    for logits in (ours, stock)
                ]
                totals += torch.stack([*losses, (ours.argmax(1) == stock.argmax(1)).sum()]).cpu()
    finally:
        remove(model)
        install(installed)
    means = totals / (len(input_ids) * predictions)
    return CacheCost(float(means[0].exp()), float(means[1].exp()), float(means[2]))
