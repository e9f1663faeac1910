"""The iterator of a loader with workers. The engine schedules; this drives it as torch would."""

import functools
import pickle
import time
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, dataloader

from .. import _native
from .._packing import unpack
from ._crew import Crew
from ._epochs import fresh_seed
from ._errors import raise_reported
from ._iterator import EpochIterator
from ._keepers import has_state
from ._messages import (
    DIED,
    ENDED,
    FAILED,
    IDLE,
    PACKED,
    WAITING,
    OrderWriter,
    Plan,
    Position,
    describe_order,
)
from ._session import Session
from ._worker import Job

# How often one batch may kill its worker before the loader gives up.
_MAX_TRIES = 3
_EXHAUSTED = object()


class ParallelIterator(EpochIterator, dataloader._MultiProcessingDataLoaderIter):
    """A subclass of torch's only so that frameworks call `_shutdown_workers`."""

    _crew: Crew | None = None
    _engine: _native.Engine

    def __init__(self, loader: Any, session: Session) -> None:
        EpochIterator.__init__(self, loader, session)
        self._prefetch_factor: int = loader.prefetch_factor
        self._in_order = bool(getattr(loader, "in_order", True))
        if self._prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._context = loader.multiprocessing_context or torch.multiprocessing
        recipe = self._recipe
        if isinstance(recipe.dataset, IterDataPipe | MapDataPipe):
            recipe.worker_init_fn = functools.partial(
                dataloader._sharding_worker_init_fn,
                recipe.worker_init_fn,
                self._world_size,
                self._rank,
            )
        self._orders = OrderWriter()
        self._workers: list[Any] = []
        self._respawns = 0
        self._reset(loader, first_iter=True)

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._crew is None

    @property
    def _any_worker_will_do(self) -> bool:
        """Whether a batch is the same whoever makes it, and whatever they made before."""
        return self._session.options.seeding == "batch" and not self._recipe.is_stream

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        carried = self._wind_up() if self._crew else ()
        self._failure: str | None = None
        self._sampler_ran_out = False
        epoch = self._open_epoch(loader, first_iter or self._crew is None)
        is_starting = self._crew is None
        try:
            if is_starting:
                self._start_workers()
            start = epoch.start._replace(workers=carried) if carried else epoch.start
            engine = self._engine
            engine.begin_epoch(epoch.setup.epoch, pickle.dumps(epoch.setup), start)
            epoch.follow(lambda: Position(*engine.position()))
            for _ in range(self._prefetch_factor * self._num_workers):
                self._submit()
            if is_starting and self._crew:
                self._crew.await_forked()
        except BaseException:
            self._shutdown_workers(patiently=False)
            raise

    def _start_workers(self) -> None:
        is_free = self._any_worker_will_do or not self._in_order
        plan = Plan(self._num_workers, self._prefetch_factor, is_free, self._in_order)
        self._engine = self._pool.take(plan)
        self._crew = Crew(self._engine, self._context, self._recipe)
        self._workers = self._crew.processes
        self._crew.start([self._job(it, self._base_seed) for it in range(self._num_workers)])
        self._placement.settle(self._pin_memory)
        self._placement.attach(self._engine)

    def _job(self, worker: int, base_seed: int) -> Job:
        options = self._session.options
        sends_state = options.stateful or options.on_worker_death == "respawn"
        return Job(worker, self._num_workers, base_seed, self._placement.device, sends_state)

    def _wind_up(self) -> list[tuple[int, bool, bytes | None]]:
        """Ends the epoch of persistent workers, and returns the state that each begins the next in.

        torch's workers finish their orders even after a `break`, and draw random numbers for them.
        """
        assert self._crew is not None
        if not self._crew.is_ours or self._session.history.resumption:
            self._shutdown_workers()
            self._pool = self._session.pool
            return []
        self._epoch.freeze(self._epoch.position())
        if not (self._any_worker_will_do or self._epoch.finished):
            before, step, since = self._engine.stats(), WAITING, None
            try:
                while step not in (IDLE, DIED):
                    step = self._engine.next()[0]
                    since = self._keep_waiting(since) if step == WAITING else None
            finally:
                self._pool.discount(before, self._engine.stats())
            if step == DIED:
                self._shutdown_workers(patiently=False)
                return []
        return [(0, False, state) for _, _, state in self._engine.position()[3]]

    def _submit(self) -> bool:
        """Draws the next indices and orders their batch."""
        # Not a `for`: some samplers, Lightning's for one, start again at each `iter()`.
        while (index := next(self._sampler_iter, _EXHAUSTED)) is not _EXHAUSTED:
            if self._engine.submit(self._orders.write(index)):
                return True
            # A batch delivered out of order before the resume. A stream's sampler never ends.
            if self._recipe.is_stream and not self._engine.has_room():
                return False
        self._sampler_ran_out = True
        return False

    def _next_batch(self) -> Any:
        if self._crew is None:
            if self._failure:
                raise RuntimeError(self._failure)
            raise StopIteration
        since = None
        while True:
            step, value, pageable = self._engine.next()
            if step <= FAILED:
                break
            if step == WAITING:
                since = self._keep_waiting(since)
                continue
            since = None
            if step == ENDED:
                while self._submit() and self._engine.has_room():
                    pass
            elif step == DIED:
                self._mourn(*value)
            elif self._sampler_ran_out or not self._submit():
                self._epoch.finished = True
                if not self._persistent_workers:
                    self._shutdown_workers()
                raise StopIteration
        self._submit()
        if step == FAILED:
            raise_reported(value)
        if step == PACKED:
            value = unpack(value)
        elif not pageable:
            return value
        return self._placement.pin(value, pageable) if self._placement.pins else value

    def _keep_waiting(self, since: float | None) -> float:
        """Raises if the wait has lasted too long, and returns when it began."""
        assert self._crew is not None
        self._crew.notice_exits()
        now = time.monotonic()
        since = since or now - _native.WAIT_SLICE_SECONDS
        if self._timeout and now - since >= self._timeout:
            awaited = " and ".join(
                f"{self._crew.name(worker)} to make {self._describe(number, order)}"
                for worker, number, order in self._engine.awaited()
            )
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout} seconds, waiting for {awaited}"
            )
        return since

    def _describe(self, number: int, order: bytes) -> str:
        return describe_order(number, order, self._recipe.is_stream)

    def _mourn(
        self, worker: int, tries: int, lost: list[tuple[int, int, bytes]], cause: str
    ) -> None:
        """Replaces a dead worker, or stops the rest and raises."""
        assert self._crew is not None
        message = f"DataLoader {self._crew.name(worker)} {self._crew.bury(worker, cause)}"
        if lost:
            message += f", while making {self._describe(*lost[0][1:])}"
        if self._session.options.on_worker_death == "respawn":
            if tries >= _MAX_TRIES:
                message += f". It has died {tries} times there, and is not replaced again"
            elif self._recipe.is_stream and not self._can_replay():
                message += (
                    ". It is not replaced, because its stream cannot be replayed: the iterable "
                    "dataset has no state_dict and load_state_dict, and no state has come from "
                    "its iterator"
                )
            else:
                self._respawn(worker)
                return
        self._failure = message
        self._shutdown_workers(patiently=False)
        raise RuntimeError(message)

    def _can_replay(self) -> bool:
        return has_state(self._dataset) or any(it[2] for it in self._engine.position()[3])

    def _respawn(self, worker: int) -> None:
        assert self._crew is not None
        self._respawns += 1
        seed = self._base_seed
        if not self._recipe.is_stream:
            seed = fresh_seed(seed, self._epoch.setup.epoch, 2**63 + self._respawns)
        self._engine.replace(worker)
        self._crew.start([self._job(worker, seed)])

    def _shutdown_workers(self, patiently: bool = True) -> None:
        crew, self._crew = self._crew, None
        # At exit `multiprocessing` ends the workers, and the modules used here may be gone.
        if crew is None or _utils is None or _utils.python_exit_status is not False:
            return
        if crew.is_ours:
            self._epoch.freeze(self._epoch.position())
            crew.stop(patiently)
            self._pool.give_back(self._engine)
            del self._engine
