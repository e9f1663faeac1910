"""The iterator of a loader with workers. The native supervisor schedules; this feeds it."""

import functools
import os
import pickle
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._C._autograd import _profiler_enabled
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, dataloader

from .._interrupts import is_interrupt
from .._native import Position, Replies, Taken
from ._draws import ENDED
from ._errors import raise_reported
from ._guessing import Guesser, obstacle_to_guessing
from ._iterator import EpochIterator, Prepared
from ._messages import OrderWriter, Plan
from ._session import Session
from ._user_state import has_state
from ._worker import Job
from ._workers import Workers

if TYPE_CHECKING:
    from ._stage import Stage

# How long a dismissed worker may take to finish its batch: as under torch, and after a failure.
_BATCH_SECONDS, _HURRIED_SECONDS = 5.0, 0.5
# The native engine's limits.
MAX_WORKERS, MAX_PREFETCH = 4096, 1 << 16


class ParallelIterator(EpochIterator, dataloader._MultiProcessingDataLoaderIter):
    """A subclass of torch's only so that frameworks call `_shutdown_workers`."""

    _running: Workers | None = None
    _replies: Replies | None = None
    _guesser: Guesser | None = None
    _stage: "Stage"

    def __init__(self, loader: Any, session: Session) -> None:
        EpochIterator.__init__(self, loader, session)
        self._prefetch_factor: int = loader.prefetch_factor
        self._in_order = bool(getattr(loader, "in_order", True))
        if self._prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        for name, most in (("num_workers", MAX_WORKERS), ("prefetch_factor", MAX_PREFETCH)):
            if getattr(loader, name) > most:
                raise ValueError(f"{name} must be at most {most}, not {getattr(loader, name)}")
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
        self._reset(loader, first_iter=True)

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._running is None

    @property
    def _any_worker_will_do(self) -> bool:
        """Whether a batch is the same whoever makes it, and whatever they made before."""
        is_personal = self._recipe.is_stream or has_state(self._dataset)
        return self._session.options.seeding == "batch" and not is_personal

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        try:
            with self._session.history.undone_on_error():
                self._begin_epoch(loader, self._wind_up())
        except BaseException:
            self._shutdown_workers(_HURRIED_SECONDS)
            raise

    def _begin_epoch(self, loader: Any, carried: Position | None) -> None:
        self._failure: str | None = None
        self._end: Taken | None = None
        self._plain_draw: Callable[[int], Any] | None = None
        """Set while batches may take the short way through `_prepare`."""
        epoch = self._open_epoch(loader, carried is None, carried)
        workers = self._running or self._start_workers(loader)
        workers.epoch = epoch.setup.epoch
        stream_order = b"" if self._recipe.is_stream else None
        setup = pickle.dumps(epoch.setup)
        if self._guesser:
            self._guesser.begin(loader, epoch.setup)
        self._replies = replies = workers.engine.begin_epoch(setup, epoch.progress, stream_order)
        replies.order(self._draw, self._orders.write)
        if carried is None:
            workers.await_forked()
        self._stage = self._placement.stage(replies.look_ahead)

    def _start_workers(self, loader: Any) -> Workers:
        options = self._session.options
        respawns = options.on_worker_death == "respawn"
        plan = Plan(
            workers=self._num_workers,
            prefetch=self._prefetch_factor,
            to_whoever_is_free=self._any_worker_will_do or not self._in_order,
            in_order=self._in_order,
            respawns=respawns,
            can_always_replay=not self._recipe.is_stream or has_state(self._dataset),
        )
        sends_state = options.stateful or respawns
        device, pid = self._placement.device, os.getpid()
        is_forked = self._context.get_start_method() == "fork"
        board = self._pool.profile.open_board(loader, is_forked)
        job = Job(0, self._num_workers, self._base_seed, device, sends_state, pid, board)
        engine = self._pool.take(plan)
        self._running = workers = Workers(engine, self._context, self._recipe, job, options)
        self._workers = workers.processes
        workers.start_all()
        self._placement.settle(self._pin_memory)
        self._placement.attach(engine)
        may_guess = options.prefetch_epochs and not obstacle_to_guessing(loader)
        self._guesser = Guesser(loader, engine, self._session.history) if may_guess else None
        return workers

    def _wind_up(self) -> Position | None:
        """Ends the epoch of persistent workers. Returns where they begin the next, if they stay.

        torch's workers finish their orders even after a `break`, and draw random numbers for them.
        """
        workers, replies = self._running, self._replies
        if not (workers and replies and workers.is_ours) or self._session.history.resumption:
            self._shutdown_workers()
            self._pool = self._session.pool
            return None
        self._close_epoch()
        turn = 0
        try:
            while not (self._any_worker_will_do or (taken := self._wait(turn)).is_end):
                taken.batch, turn = None, taken.turn + 1
        except RuntimeError:
            if not workers.failure:
                raise
            return None
        return replies.close().carried_over()

    def _draw(self, number: int) -> Any:
        assert self._epoch.draws is not None
        index = self._epoch.draws.get(number)
        if self._guesser:
            self._guesser.note(number, None if index is ENDED else self._orders.write(index))
        return index

    def _plain_drawer(self) -> Callable[[int], Any] | None:
        """It must not refer to this iterator, whose workers stop when the user lets go of it."""
        draws = self._epoch.draws
        return draws.get if draws and not (self._timeout or self._guesser) else None

    def _prepare(self) -> Prepared:
        """The usual batch takes one native call. Anything else is left for `_take` to meet."""
        replies, draw = self._replies, self._plain_draw
        if draw and replies and not _profiler_enabled():
            try:
                taken = replies.take_plain(self._running, draw, self._orders.write)
            except RuntimeError:
                self._stop_if_failed()
                raise
            try:
                if taken:
                    return taken, taken.batch, None
            except Exception as error:
                if is_interrupt(error):
                    raise
        return super()._prepare()

    def _take(self) -> Prepared:
        replies = self._replies
        if self._end or self._running is None or replies is None:
            return self._finish()
        taken = self._wait()
        if taken.is_end:
            self._plain_draw, self._end = None, taken
            return self._finish()
        replies.order(self._draw, self._orders.write)
        self._plain_draw = None if self._placement.is_needed_for(taken) else self._plain_drawer()
        try:
            if (report := taken.failure) is not None:
                raise_reported(report)
            return taken, self._stage.place(taken), None
        except Exception as error:
            if is_interrupt(error):
                raise
            if not taken.is_batch:
                # Its frames refer to it and to this iterator, and would keep the workers alive.
                traceback.clear_frames(error.__traceback__)
                error.with_traceback(None)
            return taken, None, error

    def _finish(self) -> Prepared:
        if self._failure:
            raise RuntimeError(self._failure)
        if self._end is None:
            raise StopIteration
        if self._running and not self._persistent_workers:
            self._stop(self._running, _BATCH_SECONDS)
        if self._epoch.draws:
            self._epoch.draws.check_complete()
        return self._end, None, None

    def _wait(self, turn: int = 0) -> Taken:
        workers, replies = self._running, self._replies
        assert workers and replies
        deadline = time.monotonic() + self._timeout if self._timeout else None
        try:
            while (taken := replies.take(workers, turn)) is None:
                if deadline and time.monotonic() >= deadline:
                    raise RuntimeError(
                        f"DataLoader timed out after {self._timeout} seconds, "
                        f"waiting for {workers.describe_awaited()}{workers.awaited_stacks()}"
                    )
        except RuntimeError:
            self._stop_if_failed()
            raise
        return taken

    def _stop_if_failed(self) -> None:
        if self._running and self._running.failure:
            self._failure = self._running.failure
            self._shutdown_workers(_HURRIED_SECONDS)

    def _close_epoch(self) -> None:
        if self._replies:
            self._replies.close()
        if stage := vars(self).get("_stage"):
            stage.close()

    def _stop(self, workers: Workers, seconds: float) -> None:
        """After an interrupt it can be called again, and the workers lose no time to leave."""
        self._close_epoch()
        workers.stop(seconds)
        self._running = self._replies = None
        self._pool.give_back(workers.engine)

    def _shutdown_workers(self, seconds: float = _BATCH_SECONDS) -> None:
        workers = self._running
        try:
            # At exit `multiprocessing` ends the workers, and the modules used here may be gone.
            if workers and _utils and _utils.python_exit_status is False and workers.is_ours:
                self._stop(workers, seconds)
        except BaseException:
            if workers:
                workers.kill_all()
            raise
        finally:
            self._running = self._replies = None
