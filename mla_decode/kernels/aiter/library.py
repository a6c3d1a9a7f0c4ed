"""Finding aiter, and telling its generations apart."""

import functools
from types import ModuleType

import torch

from ..fallback import Missing


def _parameter_names(function: str) -> list[str] | None:
    """The parameters of one of aiter's ops, from its schema. None if the function is no op."""
    op = getattr(torch.ops.aiter, function, None)
    return None if op is None else [argument.name for argument in op.default._schema.arguments]


@functools.cache
def import_aiter() -> ModuleType | Missing:
    """The module aiter, or why it cannot be used."""
    try:
        import aiter
    except Exception as error:  # RuntimeError without ROCm, and others from a broken build
        return Missing(f"AMD's aiter does not import ({error})")
    if not hasattr(aiter, "mla_reduce_v1"):
        return Missing(
            "the installed `aiter` has no mla_reduce_v1: it is too old, or AITER_TRITON_ONLY or "
            "AITER_AOT_IMPORT is set, or it is PyPI's, which is another project"
        )
    planner = _parameter_names("get_mla_metadata_v1")
    if planner is not None and "kv_last_page_lens" not in planner:
        return Missing("the installed aiter is too old: its planner lacks kv_last_page_lens")
    return aiter


@functools.cache
def reducer_keywords() -> dict[str, int]:
    """Newer reducers require a split count, where 0 means automatic."""
    newer = "num_kv_splits" in (_parameter_names("mla_reduce_v1") or ())
    return {"num_kv_splits": 0} if newer else {}
