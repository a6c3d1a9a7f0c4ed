"""What every adapter checks at start-up."""

import re

# Each model's (latent, rope) widths must be among those that `decode` takes.
_WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32), (128, 32))


def release_of(version: str) -> tuple[int, ...]:
    """(0, 33, 1) for "0.33.1.dev4+cu130"."""
    numbers = re.match(r"[\d.]*", version)
    return tuple(int(number) for number in numbers[0].split(".") if number) if numbers else ()


def require_release(engine: str, version: str, supported: str) -> None:
    """Backends subclass an engine's internals, which change without notice between releases."""
    wanted = release_of(supported)
    if release_of(version)[: len(wanted)] != wanted:
        # Not an ImportError, whose message an engine may drop.
        raise RuntimeError(
            f"mla_decode's backend is for {engine} {supported}, and this is {engine} {version}. "
            "Install that release, or select another attention backend."
        )


def require_widths(latent: int, rope: int) -> None:
    if (latent, rope) not in _WIDTHS:
        known = ", ".join("+".join(map(str, pair)) for pair in _WIDTHS)
        raise ValueError(
            f"mla_decode takes kv_lora_rank + qk_rope_head_dim of {known}, "
            f"but this model has {latent}+{rope}"
        )
