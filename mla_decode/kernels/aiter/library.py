"""Finding aiter, and telling its generations apart."""

import functools
from types import ModuleType

import torch


def _parameter_names(function: str) -> list[str] | None:
    """Its ops hide their signatures, so only the schema tells. Some functions are not ops."""
    op = getattr(torch.ops.aiter, function, None)
    return None if op is None else [argument.name for argument in op.default._schema.arguments]


@functools.cache
def import_aiter() -> ModuleType | str:
    """The module, or why there is none."""
    try:
        import aiter
    except Exception as error:  # RuntimeError without ROCm, and others from a broken build
        return f"aiter does not import ({error})"
    if not hasattr(aiter, "mla_reduce_v1"):
        return "the installed `aiter` is not AMD's, or too old; PyPI's is another project"
    planner = _parameter_names("get_mla_metadata_v1")
    if planner is not None and "kv_last_page_lens" not in planner:
        return "the installed aiter is too old: its planner lacks kv_last_page_lens"
    return aiter


@functools.cache
def reducer_keywords() -> dict[str, int]:
    """Newer reducers require a split count, where 0 means automatic."""
    newer = "num_kv_splits" in (_parameter_names("mla_reduce_v1") or ())
    return {"num_kv_splits": 0} if newer else {}
