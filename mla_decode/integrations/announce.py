"""The line in an engine's log that shows that our kernels serve it."""

import logging
import time
from collections.abc import Callable, Iterable

import mla_decode

_announced: set[str] = set()


def announce_warm_up(
    logger: logging.Logger, warm_up: Callable[[], Iterable[str]], scorer: str | None = None
) -> None:
    """Call `warm_up`, which returns the names of kernels, and log them with its time.

    In a sparse model, `scorer` names who computes the indexer's scores.
    An engine warms up again for a draft model, and after it has measured memory. That is logged
    only if it brings other kernels.
    """
    began = time.perf_counter()
    kernels = ", ".join(sorted(set(warm_up())))
    if scorer is not None:
        kernels += f". The indexer's scores come from {scorer}"
    if kernels not in _announced:
        _announced.add(kernels)
        logger.info(
            "mla_decode %s decodes with kernels: %s. Warm-up took %.1f s.",
            mla_decode.__version__,
            kernels,
            time.perf_counter() - began,
        )
