"""The decode calls of some models, as fields of a `Case`. Heads are those of the whole model."""

from typing import Any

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


def model_fields(name: str, ranks: int) -> dict[str, Any]:
    """For one of `ranks` that share the heads."""
    if (heads := MODELS[name]["heads"]) % ranks:
        raise ValueError(f"--tp {ranks} does not divide the {heads} heads of {name}")
    return MODELS[name] | {"heads": heads // ranks}
