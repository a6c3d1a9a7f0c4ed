"""Random combinations of features, against float64.

Without a variable, each test makes a few calls, the same every time.

    RANDOM_SECONDS=120   each of the kernels' tests draws calls for that long
    RANDOM_SEED=17003    only the call that a failure named; with seconds, all from its form on

A seed gives smaller sizes on a CPU than on a GPU. `--log-cli-level=INFO` names each call before it
runs, which finds one that hangs.
"""

import itertools
import logging
import os
import time

import pytest

from tests.support.cases import GPU, INTERPRETED
from tests.support.random_calls import CALLS_PER_FORM, draw_call

SECONDS = float(os.environ.get("RANDOM_SECONDS", 0))
SEED = int(os.environ["RANDOM_SEED"]) if "RANDOM_SEED" in os.environ else None

# A kernel has a test for each lane. The lanes share out the forms, and can run side by side.
# Then: the largest size of a call, the calls of each form, and a lane's forms if it has no seconds.
if GPU.is_gpu:
    LANES, WORK, CALLS, FORMS = 4, 8000, 24, 1
elif INTERPRETED:  # which compiles nothing
    LANES, WORK, CALLS, FORMS = 2, 32, 1, 15
else:
    LANES, WORK, CALLS, FORMS = 2, 40, 3, 1


def _runs(engine, seed, work):
    """Checks a call, unless the kernel lacks one of its features."""
    call = draw_call(seed, work, GPU.sms)
    logging.info("RANDOM_SEED=%d %s", seed, call)
    try:
        call.check(engine)
    except pytest.skip.Exception:
        return False
    except Exception as error:
        raise AssertionError(f"RANDOM_SEED={seed} fails on {engine.name}: {call}") from error
    return True


def _check_forms(engine, lane, lanes, work, calls, forms, seconds=0):
    if SEED is not None and not seconds:
        if not _runs(engine, SEED, work):
            pytest.skip("the kernel lacks a feature of this call")
        return
    deadline, counts = time.monotonic() + seconds, []
    for tried, form in enumerate(itertools.count((SEED or 0) // CALLS_PER_FORM + lane, lanes)):
        seeds = range(form * CALLS_PER_FORM, form * CALLS_PER_FORM + calls)
        if count := len(list(itertools.takewhile(lambda seed: _runs(engine, seed, work), seeds))):
            counts.append(count)
        assert tried < 200 * (len(counts) + 1), "the kernel refuses nearly every form"
        if counts and (time.monotonic() > deadline if seconds else len(counts) == forms):
            break
    print(f"{engine.name} was right in {sum(counts)} calls of {len(counts)} forms")


@pytest.mark.slow
@pytest.mark.also_emulated
@pytest.mark.parametrize("lane", range(LANES if SECONDS or SEED is None else 1))
def test_random_calls(kernel, lane):
    _check_forms(kernel, lane, LANES, WORK, CALLS, FORMS, SECONDS)


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_random_calls_in_pytorch(engine):
    _check_forms(engine, lane=0, lanes=1, work=400, calls=1, forms=120)
