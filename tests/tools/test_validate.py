"""`mla-decode validate`."""

import os
import pickle
import signal
import time

import pytest
import torch

from mla_decode import custom_kernel
from mla_decode.kernels.fallback import Missing
from mla_decode.runtime.registry import KERNELS
from mla_decode.tools import cli, validate, workload
from mla_decode.tools.isolation import Crash, Worker
from mla_decode.tools.report import Outcome, Report
from mla_decode.tools.workload import Case
from tests.support.cases import DEVICE


class _InThisProcess(Worker):
    def run(self, function, *arguments):
        return function(*arguments)


def _crash_on_the_first_case(case, *rest):
    """It runs in the child process, where `measure` is the real one."""
    if case.batch == 1:
        print("Memory access fault", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return validate.measure(case, *rest)


def test_a_crash_is_reported_and_the_next_call_still_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(validate, "measure", _crash_on_the_first_case)
    cases, path = {"Calls": [Case(1, 9), Case(2, 9)]}, tmp_path / "report.md"
    assert validate.validate(cases, DEVICE, "torch", 600, path) == 1
    report = path.read_text(encoding="utf-8")
    assert "FAILED: 1 ok, 0 inexact, 0 wrong, 1 crashed" in report and torch.__version__ in report
    assert "| 1x9, fp8, 16 heads, contiguous | torch | CRASHED |" in report
    assert "| 2x9, fp8, 16 heads, contiguous | torch | ok |" in report
    assert "signal 9" in report and "Memory access fault" in report


@pytest.mark.slow
def test_a_worker_outlives_an_exception_and_a_hang():
    with Worker(600) as worker:
        first = worker.run(os.getpid)
        assert worker.run(os.getpid) == first != os.getpid()
        with pytest.raises(Crash, match="ZeroDivisionError"):
            worker.run(divmod, 1, 0)
        second = worker.run(os.getpid)
        assert second != first
        worker._timeout = 0.1
        with pytest.raises(Crash, match=r"no answer in 0\.1 s"):
            worker.run(time.sleep, 600)
        with pytest.raises(ProcessLookupError):
            os.kill(second, 0)


def test_every_call_of_the_command_runs(monkeypatch, capsys):
    monkeypatch.setattr(validate, "Worker", _InThisProcess)
    assert cli.main(["validate", "--shape", "2x20", "--backend", "torch", "-o", "-"]) == 0
    calls = sum(map(len, validate.suites([(2, 20)]).values()))
    assert capsys.readouterr().out.count("| torch | ok |") == calls > 10


def test_every_kernel_has_a_backend_that_the_command_tries():
    assert all(set(kernel.backends) - {"triton"} for kernel in KERNELS)


@pytest.mark.parametrize("wrong_by", [1.02, torch.nan])
def test_a_kernel_that_is_wrong_only_on_peaked_scores_fails(monkeypatch, capsys, wrong_by):
    def planted(data, **settings):
        return custom_kernel(data, **settings) * (wrong_by if data[0].float().std() > 4 else 1)

    monkeypatch.setattr(workload, "custom_kernel", planted)
    monkeypatch.setattr(validate, "Worker", _InThisProcess)
    assert validate.validate({"Calls": [Case(1, 9)]}, DEVICE, "torch", 600, cli.STDOUT) == 1
    assert "| torch | WRONG |" in capsys.readouterr().out


def test_a_run_that_checks_nothing_fails(monkeypatch, capsys):
    monkeypatch.setattr(validate, "Worker", _InThisProcess)
    cases = {"Calls": [Case(1, 9, "bf16"), Case(2**20, 2**20)]}
    assert validate.validate(cases, DEVICE, "aiter", 600, cli.STDOUT) == 1
    report = capsys.readouterr().out
    assert "- aiter, 1 x: it needs a " in report and "needs about" in report


def test_the_summary_names_a_backend_whose_software_is_missing(monkeypatch):
    report = Report("", 2)
    monkeypatch.setattr(KERNELS[-1], "refusal", lambda problem: Missing("a library is absent"))
    for backend in "aiter", "torch":
        outcome = validate.measure(Case(1, 9, "bf16"), DEVICE, backend, False)
        report.add("Calls", pickle.loads(pickle.dumps(outcome)))  # as from the child process
    assert report.summary().endswith("Not checked, for want of software: torch.")


def test_an_interrupted_run_leaves_its_report(monkeypatch, tmp_path):
    path, drafts = tmp_path / "report.md", []

    def measure(case, device, backend, timed):
        if path.exists():
            drafts.append(path.read_text(encoding="utf-8"))
            raise KeyboardInterrupt
        return Outcome(case, backend, "ok")

    monkeypatch.setattr(validate, "Worker", _InThisProcess)
    monkeypatch.setattr(validate, "measure", measure)
    assert cli.main(["validate", "-o", str(path)]) == 130
    assert drafts == [path.read_text(encoding="utf-8")] and "UNFINISHED after 1 of" in drafts[0]


def test_only_a_backend_that_ran_every_call_gets_a_geomean():
    timed = validate.measure(Case(1, 9), DEVICE, "torch", True)
    assert min(timed.times) > 0
    report = Report("", 4)
    for batch, times in (1, (2.0, 1.0)), (2, (32.0, 4.0)):
        report.add("Calls", timed._replace(case=Case(batch, 9), times=times))
    report.add("Calls", timed._replace(backend="other"))
    means = [line for line in report.markdown().splitlines() if "Geomean" in line]
    assert means == ["| Geomean | torch |  |  |  |  | 8.0 | 4.00 |"]
