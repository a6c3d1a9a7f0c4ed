"""Running functions in another process, so that one which crashes or hangs costs only itself."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Result = TypeVar("Result")
_KEPT_LINES = 40


class Crash(Exception):
    """Its arguments are how the process ended, and the last lines that it printed."""


def _serve(connection: Connection, log_name: str) -> None:
    """An exception ends the process, as a GPU's error can spoil all that follows it there."""
    log = os.open(log_name, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(all_threads=False)
    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))


class Worker:
    """A child process, which is started on demand and replaced after a failure."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: BaseProcess | None = None

    def __enter__(self) -> "Worker":
        self._log = tempfile.NamedTemporaryFile("r+", encoding="utf-8", errors="replace")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")  # a GPU's driver does not survive a fork
        self._connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._log.name))
        process.start()
        theirs.close()
        return process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(30)  # one that is stuck in the driver may never end
            self._connection.close()
            self._process = None

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The function's result, or a `Crash`. The function, arguments and result must pickle."""
        self._log.seek(0)
        self._log.truncate()
        process = self._process = self._process or self._start()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(self._timeout):
                return self._connection.recv()
            ending = f"no answer in {self._timeout:g} s"
        except (EOFError, ConnectionError):
            process.join(30)
            code = process.exitcode or 0
            ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else "an error"
        self._stop()
        raise Crash(ending, "\n".join(self._log.read().splitlines()[-_KEPT_LINES:]))
