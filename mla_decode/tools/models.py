"""The decode calls of some models, as fields of a `Case`. Heads are those of the whole model."""

from typing import Any, NamedTuple

_SPARSE = {"addressing": "topk", "topk": 2048}

MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {"heads": 128, "addressing": "paged"},
    "kimi-k2": {"heads": 64, "addressing": "paged"},
    "deepseek-v3.2": {"heads": 128, "kv_format": "v3.2", **_SPARSE},
    "glm-5": {"heads": 64, "kv_format": "v3.2", **_SPARSE},
    "glm-5.3-flash": {"heads": 64, "kv_format": "v3.2-no-rope", "key_width": 512, **_SPARSE},
    "deepseek-v4-flash": {
        "heads": 64, "kv_format": "v4", "key_width": 512, "addressing": "topk", "topk": 128,
        "extra_format": "v4", "extra_topk": 512, "sink": True,
    },
}  # fmt: skip


class Indexer(NamedTuple):
    """A sparse model's. Every rank scores with all its heads."""

    heads: int
    key_format: str = "fp8"
    pool: int = 1  # cached tokens that share one key, and are selected together
    compression: int = 1  # tokens in each entry of a second cache, from which it then selects


# As the defaults of transformers' configurations have them.
INDEXERS = {
    "deepseek-v3.2": Indexer(64),
    "glm-5": Indexer(32),
    "glm-5.3-flash": Indexer(32, pool=16),
    "deepseek-v4-flash": Indexer(64, compression=4),
}


def model_fields(name: str, ranks: int) -> dict[str, Any]:
    """For one of `ranks` that share the heads."""
    if (heads := MODELS[name]["heads"]) % ranks:
        raise ValueError(f"--tp {ranks} does not divide the {heads} heads of {name}")
    return MODELS[name] | {"heads": heads // ranks}
