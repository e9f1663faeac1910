"""The worker processes of one iterator."""

import os
import signal
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _native
from . import _worker
from ._fetcher import Recipe
from ._spawn import RecipeSender

# How long a worker may take to finish its batch and leave, and then to obey a signal.
_LEAVE_SECONDS, _SIGNAL_SECONDS = 2.0, 1.0
# How long `iter()` waits for forked workers, so that they can start before the first `next()`.
_JOIN_SECONDS = 0.25


class Crew:
    def __init__(self, engine: _native.Engine, context: Any, recipe: Recipe) -> None:
        self.processes: list[BaseProcess] = []
        self._engine, self._context, self._recipe = engine, context, recipe
        self._pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    def start(self, jobs: list[_worker.Job]) -> None:
        """Starts a process for each job, in the place of any that has died."""
        senders: list[RecipeSender] = []
        for job in jobs:
            senders.append(RecipeSender(self._recipe, senders[-1] if senders else None))
            arguments = (self._engine.address(job.worker), job, senders[-1])
            process = self._context.Process(target=_worker.run, args=arguments, daemon=True)
            process.start()
            self.processes[job.worker : job.worker + 1] = [process]
        for sender in senders:
            sender.send()

    def await_forked(self) -> None:
        if self._context.get_start_method() == "fork":
            deadline = time.monotonic() + _JOIN_SECONDS
            for worker in range(len(self.processes)):
                while not self._engine.has_joined(worker) and time.monotonic() < deadline:
                    time.sleep(0.0005)

    def notice_exits(self) -> None:
        """Tells the engine, which cannot see a worker die before it has connected."""
        for worker, process in enumerate(self.processes):
            if process.exitcode is not None:
                self._engine.notice_exit(worker)

    def bury(self, worker: int, cause: str) -> str:
        """Makes sure that a worker whose lane has ended is gone, and says how it went."""
        process = self.processes[worker]
        process.join(_SIGNAL_SECONDS)
        code = process.exitcode
        if code is None:
            _end([process])
            return f"was stopped ({cause})"
        if code >= 0:
            return f"exited unexpectedly with exit code {code}"
        name = ""
        with suppress(ValueError):
            name = f" ({signal.Signals(-code).name})"
        return f"exited unexpectedly: it was killed by signal {-code}{name}"

    def name(self, worker: int) -> str:
        return f"worker {worker} (pid {self.processes[worker].pid})"

    def stop(self, patiently: bool) -> None:
        """Workers that leave by themselves flush their files and hand their arenas back."""
        try:
            self._engine.dismiss()
            deadline = time.monotonic() + (_LEAVE_SECONDS if patiently else 0)
            while time.monotonic() < deadline and not self._engine.drain():
                if not any(process.is_alive() for process in self.processes):
                    break
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            _end(self.processes)


def _end(processes: list[BaseProcess]) -> None:
    for force in ("terminate", "kill"):
        alive = [process for process in processes if process.is_alive()]
        for process in alive:
            getattr(process, force)()
        deadline = time.monotonic() + _SIGNAL_SECONDS
        for process in alive:
            process.join(max(deadline - time.monotonic(), 0))
