"""Timing the batches that one worker, or a loader without workers, makes.

The parts of every batch are timed natively. Timing each sample, and telling sleep from computing,
cost more, so they are done only for *sampled* batches.
"""

import struct
import time
from collections.abc import Iterable, Iterator
from operator import add, sub
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ..._interrupts import ignoring
from ..._native import Stopwatch
from . import machine

# Sampling a batch costs about this many seconds, and this much more for each of its samples.
_BATCH_COST, _SAMPLE_COST = 50e-6, 0.5e-6
# Every batch is sampled while that costs at most this share of its work.
_COST_SHARE = 0.01
# Of quicker batches, only as many are sampled as this share pays for.
_QUICK_COST_SHARE = 0.0005
# The seconds of work after which quick batches are sampled, and any figures are written.
_INTERVAL = _BATCH_COST / _QUICK_COST_SHARE
_HEAD_START = 100 * _INTERVAL
# A batch has met a slow sample if it takes this long, and this many times the last sampled one.
_SLOW_SECONDS, _STRAGGLER = 0.02, 4
_FIRST_MEMORY_SECONDS = 0.25
# Reading the memory takes milliseconds. A worker this young that has touched less is spared it.
_YOUNG_SECONDS, _LITTLE_MEMORY = 2.0, 32 << 20
SLOWEST_KEPT = 5


class Totals(NamedTuple):
    """In seconds, except for the counts."""

    batches: float = 0
    samples: float = 0
    dataset: float = 0
    collate: float = 0
    send: float = 0
    blocked: float = 0
    """The part of the three above in which the worker slept, as it does for a disk or a network."""
    unseen: float = 0
    """The work that may have been done since these figures were written: a batch, or quick ones."""
    # The rest are not sums.
    slowest_batch: float = 0
    start: float = 0
    memory_growth: float = -1

    def plus(self, other: "Totals") -> "Totals":
        sums = (a + b for a, b in zip(self[:7], other, strict=False))
        return Totals(*sums, *map(max, self[7:], other[7:]))


_TOTALS = struct.Struct(f"{len(Totals._fields)}d")
_SLOW = struct.Struct("d56s")
SLOT_BYTES = _TOTALS.size + SLOWEST_KEPT * _SLOW.size


def read_slot(slot: memoryview) -> tuple[Totals, dict[str, float]]:
    """The totals, and the slowest samples' seconds by their indices as text."""
    totals = Totals(*_TOTALS.unpack_from(slot))
    entries = _SLOW.iter_unpack(slot[_TOTALS.size :])
    slowest = {it.rstrip(b"\0").decode(errors="ignore"): took for took, it in entries if took}
    return totals if totals.batches else Totals(), slowest


def _is_read_by_sample(dataset: Any) -> bool:
    """Whether torch's own code loops over a batch's indices, so that no user code sees them."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def _label(index: Any) -> str:
    # An index may be any object, and measuring must not fail a batch.
    with ignoring(Exception):
        return str(index.tolist() if hasattr(index, "tolist") else index)
    return type(index).__name__


class Recorder:
    """Run its `stopwatch` for every batch, and `record` when that asks for it.

    For a batch that is to be sampled, call `begin` and `fetched` too.
    """

    def __init__(self, slot: memoryview, memory_at_start: int | None = None) -> None:
        """Without `memory_at_start`, memory is not watched."""
        self.stopwatch = Stopwatch(_INTERVAL, _SLOW_SECONDS, _HEAD_START)
        self._slot, self._memory_at_start = slot, memory_at_start
        # A worker that replaces another goes on from its figures.
        self._totals, self._slowest = read_slot(slot)
        self._least_slow = 0.0
        # Of the last sampled batch.
        self._usual_fetch = self._blocked_share = 0.0
        self._samples, self._usage = 1, machine.thread_usage()
        self._is_sampled = False
        self._stamps: list[float] = []
        self._is_batched = self._is_by_sample = False
        self._born = time.perf_counter()
        self._memory_due = self._born + _FIRST_MEMORY_SECONDS

    def open(self, dataset: Any, is_batched: bool, start_seconds: float = 0) -> None:
        self._is_batched = is_batched
        self._is_by_sample = is_batched and _is_read_by_sample(dataset)
        self._totals = self._totals._replace(start=max(start_seconds, self._totals.start))

    def begin(self, index: Any) -> Any:
        """Returns what to fetch in the place of `index`."""
        self._is_sampled, self._stamps, self._usage = True, [], machine.thread_usage()
        return self._stamped(index) if self._is_by_sample and type(index) is list else index

    def _stamped(self, indices: list[Any]) -> Iterator[Any]:
        stamp, now = self._stamps.append, time.perf_counter
        for index in indices:
            stamp(now())
            yield index

    def fetched(self, samples: Any) -> None:
        self._stamps.append(time.perf_counter())
        self._samples = len(samples) if self._is_batched and type(samples) is list else 1

    def record(self, index: Any) -> None:
        """After the batch of this `index`."""
        batches, parts, latest = self.stopwatch.take()
        now, took, fetch, old = time.perf_counter(), sum(latest), latest[0], self._totals
        is_sampled, self._is_sampled = self._is_sampled, False
        stamps, self._stamps = self._stamps, []
        is_straggler = fetch > max(_STRAGGLER * self._usual_fetch, _SLOW_SECONDS)
        before, self._usage = self._usage, machine.thread_usage()
        share = self._blocked_share
        if is_sampled or is_straggler:
            # A straggler is charged with all CPU time since the last record, which bounds its own.
            cpu, sleeps = map(sub, self._usage, before)
            # A worker that never slept was only waiting for a core.
            share = 1 - cpu / took if sleeps and 0 <= cpu < took else 0
        blocked = share * took + self._blocked_share * (sum(parts) - took)
        if is_sampled:
            cost = _BATCH_COST + _SAMPLE_COST * len(stamps)
            self.stopwatch.put_off(0 if cost < _COST_SHARE * took else cost / _QUICK_COST_SHARE)
            self._usual_fetch, self._blocked_share = fetch, share
        dataset, collate, send = map(add, parts, (old.dataset, old.collate, old.send))
        self._totals = Totals(
            old.batches + batches,
            old.samples + batches * self._samples,
            dataset,
            collate,
            send,
            old.blocked + blocked,
            max(_INTERVAL, (dataset + collate + send) / (old.batches + batches or 1)),
            max(old.slowest_batch, took),
            old.start,
            self._memory_growth(now) if now > self._memory_due else old.memory_growth,
        )
        _TOTALS.pack_into(self._slot, 0, *self._totals)
        if (is_sampled or is_straggler) and fetch > self._least_slow and index is not None:
            self._note_slowest(index, fetch, stamps)

    def _note_slowest(self, index: Any, fetch: float, stamps: list[float]) -> None:
        pairs: Iterable[tuple[Any, float]] = [(index, fetch)]
        if len(stamps) > 1:
            pairs = zip(index, map(sub, stamps[1:], stamps), strict=False)
        slow = {_label(it): took for it, took in pairs if took > self._least_slow}
        if slow:
            self._slowest = keep_slowest(self._slowest, slow)
            for at, (label, took) in enumerate(self._slowest.items()):
                text = label.encode(errors="replace")
                text = text if len(text) <= 56 else text[:53] + b"..."
                _SLOW.pack_into(self._slot, _TOTALS.size + at * _SLOW.size, took, text)
            if len(self._slowest) == SLOWEST_KEPT:
                self._least_slow = min(self._slowest.values())

    def _memory_growth(self, now: float) -> float:
        age, is_small = now - self._born, machine.faulted_bytes() < _LITTLE_MEMORY
        if age < _YOUNG_SECONDS and is_small:
            return self._totals.memory_growth
        private = None if self._memory_at_start is None else machine.private_bytes()
        if private is None or self._memory_at_start is None:
            self._memory_due = float("inf")
            return self._totals.memory_growth
        # A reading walks all of the process's pages, so its own cost sets the pace.
        cost = time.perf_counter() - now
        pause = 400 * cost if is_small else max(min(age, 400 * cost), 25 * cost)
        self._memory_due = now + pause
        return max(private - self._memory_at_start, self._totals.memory_growth, 0)


def keep_slowest(*groups: dict[str, float]) -> dict[str, float]:
    """The slowest first, and each index once."""
    ranked = sorted((pair for it in groups for pair in it.items()), key=lambda pair: -pair[1])
    slowest: dict[str, float] = {}
    for label, seconds in ranked:
        if len(slowest) < SLOWEST_KEPT:
            slowest.setdefault(label, seconds)
    return slowest
