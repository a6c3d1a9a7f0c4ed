"""What `mla-decode validate` found, as Markdown to paste into a bug."""

import collections
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..kernels.fallback import Missing
from .workload import EXACT_LIMIT, INEXACT_LIMIT, SCORE_KINDS, Case

_METHOD = f"""\
Errors are relative to float64, on flat scores, on peaked ones and behind a sink. An exact kernel
must stay under {EXACT_LIMIT:g} on all three, and an inexact one under {INEXACT_LIMIT:g} on flat \
scores.
A time is the median of 30 calls with cold caches; "x read" is its ratio to a pure read of the same
bytes. PyTorch is not timed, nor is anything on a CPU."""


class Outcome(NamedTuple):
    """Of one backend on one call."""

    case: Case
    backend: str
    verdict: str  # "ok", "inexact", "refused", "WRONG" or "CRASHED"
    kernel: str | None = None
    errors: dict[str, float] | None = None  # by kind of scores
    times: tuple[float, float] | None = None  # its µs, and those of a pure read
    detail: str = ""  # why it refused, or what it printed as it crashed

    @property
    def failed(self) -> bool:
        return self.verdict in ("WRONG", "CRASHED")


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _time_cells(times: tuple[float, float] | None) -> list[str]:
    return ["", ""] if times is None else [f"{times[0]:.1f}", f"{times[0] / times[1]:.2f}"]


def _table(outcomes: list[Outcome]) -> Iterator[str]:
    """A backend that was timed on every call also gets its geometric mean."""
    headings = ["Call", "Backend", "Verdict", *map(str.capitalize, SCORE_KINDS), "µs", "x read"]
    yield _row(headings)
    yield _row(["---"] * len(headings))
    timed, last_case = collections.defaultdict(list), None
    for case, backend, verdict, kernel, errors, times, _ in outcomes:
        if verdict != "refused":
            label, last_case = "" if case == last_case else case.label, case
            name = backend if kernel in (None, backend) else f"{backend} ({kernel})"
            cells = [f"{errors[kind]:.1e}" if errors else "" for kind in SCORE_KINDS]
            yield _row([label, name, verdict, *cells, *_time_cells(times)])
        if times is not None:
            timed[backend].append(times)
    for backend, pairs in timed.items():
        if len(pairs) == len({outcome.case for outcome in outcomes}):
            own, read = map(statistics.geometric_mean, zip(*pairs, strict=True))
            yield _row(["Geomean", backend, "", "", "", "", *_time_cells((own, read))])


class Report:
    def __init__(self, setup: str, planned: int) -> None:
        self._setup, self.planned = setup, planned
        self._suites: dict[str, list[Outcome]] = {}
        self._outcomes: list[Outcome] = []

    def add(self, suite: str, outcome: Outcome) -> None:
        self._suites.setdefault(suite, []).append(outcome)
        self._outcomes.append(outcome)

    @property
    def done(self) -> int:
        return len(self._outcomes)

    @property
    def passed(self) -> bool:
        """Not if every call was refused, as then nothing was checked."""
        ran = [outcome for outcome in self._outcomes if outcome.verdict != "refused"]
        return self.done == self.planned and bool(ran) and not any(o.failed for o in ran)

    def summary(self) -> str:
        counts = collections.Counter(outcome.verdict.lower() for outcome in self._outcomes)
        state = "Passed" if self.passed else "FAILED"
        if self.done < self.planned:
            state = f"UNFINISHED after {self.done} of {self.planned}"
        verdicts = "ok", "inexact", "wrong", "crashed", "refused"
        summary = f"{state}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in verdicts)}."
        if unchecked := {o.backend for o in self._outcomes if isinstance(o.detail, Missing)}:
            summary += f" Not checked, for want of software: {', '.join(sorted(unchecked))}."
        return summary

    def markdown(self) -> str:
        parts = ["# mla-decode validate", self.summary(), f"```text\n{self._setup}\n```", _METHOD]
        for title, outcomes in self._suites.items():
            parts += [f"## {title}", "\n".join(_table(outcomes))]
        refusals = collections.Counter(
            (outcome.backend, outcome.detail)
            for outcome in self._outcomes
            if outcome.verdict == "refused"
        )
        lines = [f"- {backend}, {n} x: {cause}" for (backend, cause), n in sorted(refusals.items())]
        parts += ["## Refusals", "\n".join(lines)] if lines else []
        crashes: dict[str, list[str]] = {}  # one fault often ends many calls in the same words
        for case, backend, verdict, *_, detail in self._outcomes:
            if verdict == "CRASHED":
                crashes.setdefault(detail, []).append(f"- {backend}: {case.label}")
        for detail, calls in crashes.items():
            parts += ["## A crash", "\n".join(calls), f"```text\n{detail}\n```"]
        return "\n\n".join(parts) + "\n"
