"""What each cache format costs a trained model, in perplexity and in agreement with fp32.

python -m benchmarks.cache_formats TEXT_FILE

The model is a proxy: it is small, and has grouped-query attention, not MLA. In each layer, a
token's values and rotated keys are laid in one row, padded with zeros to the format's width, and
quantized. Attention then runs in fp32 on the dequantized rows, so the error is the format's alone.
For an MLA model, use `mla_decode.integrations.transformers.measure_cache_format`.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import mla_decode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each format's key width, and its quantizer.
FORMATS: dict[str, tuple[int, Callable[[torch.Tensor], Any]]] = {
    "bf16": (576, lambda rows: mla_decode.DenseCache(rows.bfloat16())),
    "fp8": (576, mla_decode.quantize_fp8),
    **{
        layout: (width, functools.partial(mla_decode.quantize_packed, layout=layout))
        for layout, width in [("v3.2", 576), ("v4", 512), ("v4.1-fp8", 512), ("v4.1-fp4", 512)]
    },
    "mxfp4": (576, mla_decode.quantize_mxfp4),
}


class RoundTripCache(transformers.DynamicCache):
    """Hands attention the keys and values of one pass as a cache format would return them."""

    def __init__(self, cache_format: str) -> None:
        super().__init__()
        self.width, self.quantize = FORMATS[cache_format]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        heads = torch.cat([values, keys], 1).transpose(1, 2)  # (1, tokens, 2 * KV heads, width)
        rows = heads.flatten(2)
        padded = torch.nn.functional.pad(rows, (0, self.width - rows.shape[2]))
        restored = mla_decode.dequantize(self.quantize(padded))[..., : rows.shape[2]]
        values, keys = restored.reshape(heads.shape).transpose(1, 2).chunk(2, 1)
        return keys, values


@torch.no_grad()
def score(model: Any, window: torch.Tensor) -> torch.Tensor:
    """A row for each format: its loss less fp32's, its agreement, its divergence, fp32's loss."""

    def predict(cache: Any) -> torch.Tensor:
        return model(window[None], past_key_values=cache).logits[0, :-1].log_softmax(1)

    stock = predict(transformers.DynamicCache())
    stock_loss = torch.nn.functional.nll_loss(stock, window[1:])
    rows = []
    for cache_format in FORMATS:
        ours = predict(RoundTripCache(cache_format))
        loss = torch.nn.functional.nll_loss(ours, window[1:])
        agreement = (ours.argmax(1) == stock.argmax(1)).float().mean()
        divergence = torch.nn.functional.kl_div(ours, stock, reduction="batchmean", log_target=True)
        rows.append(torch.stack([loss - stock_loss, agreement, divergence, stock_loss]))
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, which is read from its start")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024, help="in each window")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False).input_ids)
    if len(ids) < (wanted := options.windows * options.tokens):
        parser.error(f"{options.text} has {len(ids)} tokens, and the windows need {wanted}")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    scores = torch.stack([score(model, window) for window in ids[:wanted].split(options.tokens)])

    print(f"{MODEL}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Perplexity in fp32: {scores[:, 0, 3].mean().exp():.2f}\n")
    print("| Cache | Perplexity | Its range over the windows | Same top token | KL, nats |")
    print("|---|---|---|---|---|")
    for cache_format, windows in zip(FORMATS, scores.unbind(1), strict=True):
        added_loss, agreement, divergence, _ = windows.mean(0).tolist()
        least, most = windows[:, 0].expm1().aminmax()
        print(
            f"| {cache_format} | {math.expm1(added_loss):+.1%} | {least:+.1%} to {most:+.1%} "
            f"| {agreement:.1%} | {divergence:.1e} |"
        )


if __name__ == "__main__":
    main()
