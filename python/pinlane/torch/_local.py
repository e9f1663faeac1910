"""The iterator of a loader without workers."""

import pickle
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from .._interrupts import ignoring, is_interrupt
from .._native import Progress, Taken, collate, gather_rows
from . import _random
from ._collate import may_replace_torch
from ._draws import ENDED
from ._fetcher import STREAM_ENDED, MapFetcher, Reader, Recipe, StreamFetcher, open_fetcher
from ._iterator import EpochIterator, Prepared
from ._messages import Setup
from ._rows import tables_of
from ._session import Session


class _Reading:
    """The dataset of one epoch. It can go back to before a batch that was interrupted."""

    def __init__(self, recipe: Recipe, setup: Setup, progress: Progress) -> None:
        self._recipe, self._setup, self._progress = recipe, setup, progress
        self._before: tuple[int, bytes | None] = (-1, None)
        """The latest turn that has begun, and the dataset's state before it."""
        self._callers_generators: dict[str, Any] | None = None
        self._open(progress.position().workers[0].state)

    def _open(self, state: bytes | None) -> None:
        batches = self._progress.position().workers[0].batches
        reader = Reader(batches=batches, state=state, is_consumer=True)
        self.fetcher: MapFetcher | StreamFetcher = self.with_own_seeds(
            open_fetcher, self._recipe, self._setup, reader
        )

    def with_own_seeds(self, function: Any, *args: Any) -> Any:
        """With `seeding="batch"`, the caller's own draws must not depend on the loader's."""
        if self._setup.batch_seed is None:
            return function(*args)
        # They are still there if an interrupt kept them from being restored.
        states = self._callers_generators or _random.raw_states(_random.GLOBALS)
        self._callers_generators = states
        try:
            return function(*args)
        finally:
            _random.restore(_random.GLOBALS, states)
            self._callers_generators = None

    def begin(self, turn: int) -> None:
        """Call it before each try at a batch."""
        began, state = self._before
        if began != turn:
            self._before = turn, (self._current_state() if self._recipe.is_stateful else None)
        elif not self._recipe.is_stream:
            if state:
                self._open(state)
        elif killer := getattr(self.fetcher, "killed_by", None):
            has_read = self._progress.position().workers[0].batches
            if not state or (not has_read and "replay" in pickle.loads(state)):
                raise RuntimeError(
                    f"{killer} landed inside the iterable dataset, which cannot go on from there, "
                    "so the epoch is not complete. Call iter() for a new epoch. With workers, or "
                    "with stateful=True and a dataset that has a state_dict, nothing is lost"
                )
            self._open(state)

    def _current_state(self) -> bytes | None:
        # A dataset may have no state before its first batch, and nobody has asked for one.
        with ignoring(Exception):
            return self.fetcher.state()
        return None

    def state(self, without_latest: bool) -> bytes | None:
        progress, (turn, before) = self._progress, self._before
        if turn == progress.turn - without_latest and not progress.is_finished:
            return before
        return self.fetcher.state() if progress.turn else self._current_state()


class LocalIterator(EpochIterator):
    def __init__(self, loader: Any, session: Session) -> None:
        super().__init__(loader, session)
        if self._timeout != 0:
            raise AssertionError(
                f"timeout={self._timeout} needs workers: pass num_workers above 0, or timeout=0"
            )
        epoch = self._open_epoch(loader, is_new_iterator=True)
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._reading = _Reading(self._recipe, epoch.setup, epoch.progress)
        self._recorder = self._pool.profile.local_recorder(loader)
        self._taken: Taken | None = None
        self._may_gather = self._recipe.may_gather
        epoch.local_state = self._reading.state
        self._placement.settle(self._pin_memory, has_workers=False)
        recipe, is_placed = self._recipe, self._pin_memory or self._placement.device
        is_seeded = epoch.setup.batch_seed is not None
        self._is_plain = not (recipe.is_stream or recipe.is_stateful or is_seeded or is_placed)
        """Whether there is nothing to do for a batch but to make it."""

    def _take(self) -> Prepared:
        progress, taken, reading = self._progress, self._taken, self._reading
        if progress.is_finished:
            return progress.open_turn(is_end=True), None, None
        if taken is None or taken.turn != progress.turn:
            taken = self._taken = progress.open_turn(is_end=False)
        made, index = taken.placed, None
        if made is None:
            if draws := self._epoch.draws:
                index = draws.get(taken.number)
                if index is ENDED:
                    draws.check_complete()
                    return progress.open_turn(is_end=True), None, None
            if not self._is_plain:
                reading.begin(taken.turn)
        try:
            if self._is_plain:
                if made is None:
                    made = taken.placed = self._make(taken.number, index)
                return taken, made[0], made[1]
            if made is None:
                made = taken.placed = reading.with_own_seeds(self._make, taken.number, index)
            reading.fetcher.release()
            if made[0] is STREAM_ENDED:
                return progress.open_turn(is_end=True), None, None
            return taken, self._placement.place_local(made[0]), made[1]
        except Exception as error:
            if is_interrupt(error):
                raise
            return taken, None, error

    def _make(self, number: int, index: Any) -> tuple[Any, Exception | None]:
        """The batch, or the exception that takes its place."""
        stopwatch, fetcher = self._recorder.stopwatch, self._reading.fetcher
        timer = self._recorder if stopwatch.start() else None
        try:
            try:
                if self._may_gather and (tables := tables_of(self._dataset)):
                    if timer:
                        timer.begin(None)
                        timer.fetched(index)
                    stopwatch.fetched()
                    if rows := gather_rows(tables, index):
                        index = None  # No sample was read by itself.
                        return rows, None
                    stopwatch.start()
                samples = fetcher.samples(number, timer.begin(index) if timer else index)
                if samples is STREAM_ENDED:
                    return samples, None
                if timer:
                    timer.fetched(samples)
                stopwatch.fetched()
                is_default = self._collate_fn is default_collate and may_replace_torch()
                if not is_default or (batch := collate(samples)) is None:
                    batch = self._collate_fn(samples)
                return batch, None
            except StopIteration as stop:
                raise self._recipe.stray_stop(number, index) from stop
        except Exception as error:
            if is_interrupt(error):
                raise
            return None, error
        finally:
            if stopwatch.stop():
                self._recorder.record(index)
