"""The worker processes of one iterator. The native supervisor says when to start and end them."""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from .. import _native
from . import _worker
from ._epochs import fresh_seed
from ._fetcher import Recipe
from ._messages import describe_batch
from ._spawn import RecipeSender
from ._user_state import has_state

if TYPE_CHECKING:
    from ._session import Options

# How long a worker may take to obey a signal.
_SIGNAL_SECONDS = 1.0
# Stands for an exit code that nobody saw. No process can have it.
_CODE_LOST = 256


class Workers:
    def __init__(
        self,
        engine: _native.Engine,
        context: Any,
        recipe: Recipe,
        job: _worker.Job,
        options: "Options",
    ) -> None:
        self.engine = engine
        self.processes: list[Any] = []
        """They are threads under a context such as that of MONAI's `ThreadDataLoader`."""
        self.epoch = 0
        self.failure: str | None = None
        self._context, self._recipe, self._job, self._options = context, recipe, job, options
        self._unsent: list[RecipeSender] = []
        self._replacements = 0
        self._pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    def start_all(self) -> None:
        self.engine.supervise(self)
        self._send_recipes()

    def await_forked(self) -> None:
        """Lets them begin before the first `next()`. Spawned ones take too long to wait for."""
        if self._context.get_start_method() == "fork":
            any(self.engine.await_start() for _ in range(3))

    def stop(self, seconds: float) -> None:
        """Workers that leave by themselves flush their files and hand their arenas back."""
        self.engine.dismiss(seconds)
        self.engine.supervise(self)

    def kill_all(self) -> None:
        for worker in range(len(self.processes)):
            self.kill(worker)

    def describe_awaited(self) -> str:
        return " and ".join(
            f"worker {worker} (pid {self.pid(worker)}) to make {self._describe(number, order)}"
            for worker, number, order in self.engine.awaited()
        )

    def awaited_stacks(self) -> str:
        awaited = sorted({worker for worker, _, _ in self.engine.awaited()})
        return self._job.board.stacks({worker: self.processes[worker] for worker in awaited})

    def _describe(self, number: int, order: bytes) -> str:
        return describe_batch(number, order and pickle.loads(order), self._recipe.is_stream)

    def _send_recipes(self) -> None:
        while self._unsent:
            self._unsent.pop(0).send()

    def _is_alive(self, process: Any) -> bool:
        """`multiprocessing` keeps a child for ever, and signals its pid, once its status is lost.

        That happens if SIGCHLD is ignored, or if an interrupt lands just after `waitpid`.
        """
        is_child = not isinstance(process, threading.Thread) and sys.platform != "win32"
        if is_child and self._context.get_start_method() != "forkserver" and process.is_alive():
            try:
                os.kill(process.pid, 0)
            except ProcessLookupError:
                process._popen.returncode = _CODE_LOST
        return bool(process.is_alive())

    def _check_threads(self) -> None:
        shared = None
        if self._options.seeding == "batch":
            shared = 'the random generators, so seeding="batch"'
        elif self._job.sends_state and has_state(self._recipe.dataset):
            shared = "the dataset, so its state"
        if shared:
            raise ValueError(
                f"the workers of this multiprocessing_context are threads. They share {shared} "
                "cannot be exact: use a context that starts processes, or num_workers=0"
            )

    # The supervisor calls the rest.

    def start(self, worker: int, address: str, is_replacement: bool) -> None:
        job = self._job._replace(worker=worker)
        if is_replacement and not self._recipe.is_stream:
            self._replacements += 1
            seed = fresh_seed(job.base_seed, self.epoch, 2**63 + self._replacements)
            job = job._replace(base_seed=seed)
        sender = RecipeSender(self._recipe, self._unsent[-1] if self._unsent else None)
        arguments = (address, job, sender)
        process = self._context.Process(target=_worker.run, args=arguments, daemon=True)
        if isinstance(process, threading.Thread):
            self._check_threads()
        process.start()
        self.processes[worker : worker + 1] = [process]
        self._unsent.append(sender)
        if is_replacement:
            self._send_recipes()

    def pid(self, worker: int) -> int | None:
        process = self.processes[worker]
        return self._pid if isinstance(process, threading.Thread) else process.pid

    def how_ended(self, worker: int) -> str | None:
        process = self.processes[worker]
        if self._is_alive(process):
            return None
        if (code := getattr(process, "exitcode", _CODE_LOST)) == _CODE_LOST:
            return "exited unexpectedly"
        if code >= 0:
            return f"exited unexpectedly with exit code {code}"
        name = ""
        with suppress(ValueError):
            name = f" ({signal.Signals(-code).name})"
        return f"exited unexpectedly: it was killed by signal {-code}{name}"

    def kill(self, worker: int) -> None:
        """A thread cannot be killed. It ends when the dataset's code returns."""
        process = self.processes[worker]
        for force in ("terminate", "kill"):
            if self._is_alive(process) and not isinstance(process, threading.Thread):
                getattr(process, force)()
                process.join(_SIGNAL_SECONDS)
        self._is_alive(process)  # This notes the end of a process whose status was lost.

    def raise_death(
        self, summary: str, number: int | None, order: bytes | None, verdict: str
    ) -> NoReturn:
        doing = "" if number is None else f", while making {self._describe(number, order or b'')}"
        self.failure = f"DataLoader {summary}{doing}{verdict}"
        if self._options.on_worker_death == "raise":
            self.failure += '. With on_worker_death="respawn", a worker that dies is replaced'
        raise RuntimeError(self.failure)
