"""The iterator of a loader without workers."""

import os
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from ._collate import may_collate_natively
from ._fetcher import Fetcher
from ._iterator import EpochIterator
from ._loopback import DECLINED, Loopback
from ._messages import Position
from ._random import GLOBALS, preserved
from ._session import Session


class _Reading:
    """How far the dataset has been read."""

    def __init__(self, fetcher: Fetcher, start: Position) -> None:
        self.fetcher, self.number, self.ahead = fetcher, start.delivered, set(start.ahead)
        self.before: Position | None = None
        """The position before a batch that is being made, for a signal handler that asks."""

    def position(self) -> Position:
        if self.before:
            return self.before
        workers = [(self.number, False, self.fetcher.state())]
        return Position(self.number, sorted(self.ahead), 0, workers)


class LocalIterator(EpochIterator):
    _loopback: Loopback | None = None

    def __init__(self, loader: Any, session: Session) -> None:
        super().__init__(loader, session)
        epoch = self._open_epoch(loader, is_new_iterator=True)
        if self._timeout != 0:
            raise AssertionError("a DataLoader with num_workers=0 requires timeout == 0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._seeds_batches = epoch.setup.batch_seed is not None
        batches, _, state = epoch.start.workers[0] if epoch.start.workers else (0, False, None)
        with preserved(GLOBALS) if self._seeds_batches else nullcontext():
            fetcher = Fetcher(self._recipe, epoch.setup, (0, 1), batches, state)
        self._reading = _Reading(fetcher, epoch.start)
        epoch.follow(self._reading.position)
        self._placement.settle(self._pin_memory)
        if self._placement.device or self._placement.pins_arenas:
            self._loopback = Loopback(self._pool, self._placement)

    def _next_batch(self) -> Any:
        reading, started = self._reading, perf_counter()
        if self._session.checkpoints:
            reading.before = None
            # A dataset may have no state before its first batch, and nobody has asked for one.
            with suppress(Exception):
                reading.before = reading.position()
        try:
            index = next(self._sampler_iter)
            while reading.number in reading.ahead:
                reading.ahead.remove(reading.number)
                reading.number += 1
                index = next(self._sampler_iter)
            reading.number += 1
            if self._seeds_batches:
                # The caller's own draws must not depend on the loader's.
                with preserved(GLOBALS):
                    batch = self._make(reading.number - 1, index)
            else:
                batch = self._make(reading.number - 1, index)
        except Exception as error:
            # The error stands for the batch. Ctrl-C and `SystemExit` do not.
            reading.before = None
            if isinstance(error, StopIteration):
                self._epoch.finished = True
                self._close()
            raise
        reading.before = None
        totals = self._pool.totals
        totals["wait_seconds"] += perf_counter() - started
        if self._loopback is None:
            totals["batches"] += 1
            totals["waits"] += 1
        return batch

    def _make(self, number: int, index: Any) -> Any:
        samples, loopback = self._reading.fetcher.samples(number, index), self._loopback
        if loopback is None:
            batch = self._collate_fn(samples)
            return self._placement.pin(batch, True) if self._placement.pins else batch
        is_default = self._collate_fn is default_collate and may_collate_natively()
        batch = loopback.collate(samples) if is_default else DECLINED
        return loopback.place(self._collate_fn(samples)) if batch is DECLINED else batch

    def _close(self) -> None:
        loopback, self._loopback = self._loopback, None
        if loopback and os is not None and self._pool.pid == os.getpid():
            loopback.close()

    def __del__(self) -> None:
        self._close()
