"""Timing the batches that one worker, or a loader without workers, makes."""

import struct
import time
from collections.abc import Iterator
from itertools import repeat
from operator import sub
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ..._interrupts import ignoring
from . import machine

# Timing a batch costs about this many seconds, and this much more for each sample.
_BATCH_COST, _SAMPLE_COST = 50e-6, 0.5e-6
# Batches go untimed as needed to keep that cost at this share of the work, after a head start.
_COST_SHARE, _HEAD_START = 0.01, 100 * _BATCH_COST
_FIRST_MEMORY_SECONDS = 0.25
# Reading the memory takes milliseconds. A worker this young that has touched less is spared it.
_YOUNG_SECONDS, _LITTLE_MEMORY = 2.0, 32 << 20
SLOWEST_KEPT = 5


class Totals(NamedTuple):
    """In seconds, except for the counts. A timed batch also counts for the untimed before it."""

    batches: float = 0
    samples: float = 0
    dataset: float = 0
    collate: float = 0
    send: float = 0
    blocked: float = 0
    """The part of the three above in which the worker slept, as it does for a disk or a network."""
    # The rest are not sums.
    slowest_batch: float = 0
    start: float = 0
    memory_growth: float = -1

    def plus(self, other: "Totals") -> "Totals":
        sums = (a + b for a, b in zip(self[:6], other, strict=False))
        return Totals(*sums, *map(max, self[6:], other[6:]))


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
    """For each batch, `next(recorder.untimed, recorder)` gives `None` or the recorder to call.

    That one call is all that an untimed batch costs.
    """

    def __init__(self, slot: memoryview, memory_at_start: int | None = None) -> None:
        """Without `memory_at_start`, memory is not watched."""
        self.untimed: Iterator[None] = repeat(None, 0)
        self._slot, self._memory_at_start = slot, memory_at_start
        # A worker that replaces another goes on from its figures.
        self._totals, self._slowest = read_slot(slot)
        self._least_slow = 0.0
        self._weight, self._credit = 1, _HEAD_START
        self._is_batched = self._is_by_sample = False
        self._born = time.perf_counter()
        self._memory_due = self._born + _FIRST_MEMORY_SECONDS

    def open(self, dataset: Any, is_batched: bool, start_seconds: float = 0) -> None:
        self._is_batched = is_batched
        self._is_by_sample = is_batched and _is_read_by_sample(dataset)
        self._totals = self._totals._replace(start=max(start_seconds, self._totals.start))

    def begin(self, index: Any) -> Any:
        """Returns what to fetch in the place of `index`."""
        self._index, self._collated = index, 0.0
        self._stamps: list[float] = []
        self._usage = machine.thread_usage()
        self._began = time.perf_counter()
        return self._stamped(index) if self._is_by_sample and type(index) is list else index

    def _stamped(self, indices: list[Any]) -> Iterator[Any]:
        stamp, now = self._stamps.append, time.perf_counter
        for index in indices:
            stamp(now())
            yield index

    def fetched(self, samples: Any) -> None:
        self._fetched = time.perf_counter()
        self._samples = len(samples) if self._is_batched and type(samples) is list else 1

    def collated(self) -> None:
        """Not called where collating and sending are one step, which then counts as collating."""
        self._collated = time.perf_counter()

    def end(self) -> None:
        now = time.perf_counter()
        cpu, sleeps = map(sub, machine.thread_usage(), self._usage)
        took, collated, weight, old = (
            now - self._began,
            self._collated or now,
            self._weight,
            self._totals,
        )
        self._totals = Totals(
            old.batches + weight,
            old.samples + weight * self._samples,
            old.dataset + weight * (self._fetched - self._began),
            old.collate + weight * (collated - self._fetched),
            old.send + weight * (now - collated),
            # A worker that never slept was only waiting for a core.
            old.blocked + (weight * max(took - cpu, 0) if sleeps else 0),
            max(old.slowest_batch, took),
            old.start,
            self._memory_growth(now) if now > self._memory_due else old.memory_growth,
        )
        _TOTALS.pack_into(self._slot, 0, *self._totals)
        if self._fetched - self._began > self._least_slow:
            self._note_slowest()

        # Timing slows a batch, so the untimed ones are quicker than this one.
        earned = max(took - _BATCH_COST, 3e-6) * _COST_SHARE
        self._credit += earned - _BATCH_COST - _SAMPLE_COST * len(self._stamps)
        untimed = max(int(-self._credit / earned), 0)
        self._credit += untimed * earned
        self.untimed, self._weight = repeat(None, untimed), untimed + 1

    def _note_slowest(self) -> None:
        index, stamps = self._index, self._stamps
        if stamps:
            seconds = list(map(sub, [*stamps[1:], self._fetched], stamps))
            pairs = zip(index, seconds, strict=False)
            slow = {_label(it): took for it, took in pairs if took > self._least_slow}
        else:
            slow = {} if index is None else {_label(index): self._fetched - self._began}
        if slow:
            self._slowest = keep_slowest(self._slowest, slow)
            for at, (label, took) in enumerate(self._slowest.items()):
                text = label.encode(errors="replace")
                text = text if len(text) <= 56 else text[:53] + b"..."
                _SLOW.pack_into(self._slot, _TOTALS.size + at * _SLOW.size, took, text)
            if len(self._slowest) == SLOWEST_KEPT:
                self._least_slow = min(self._slowest.values())

    def _memory_growth(self, now: float) -> float:
        if now - self._born < _YOUNG_SECONDS and machine.faulted_bytes() < _LITTLE_MEMORY:
            return self._totals.memory_growth
        private = None if self._memory_at_start is None else machine.private_bytes()
        if private is None or self._memory_at_start is None:
            self._memory_due = float("inf")
            return self._totals.memory_growth
        # A reading walks all of the process's pages, so its own cost sets the pace.
        cost = time.perf_counter() - now
        self._memory_due = now + max(min(now - self._born, 400 * cost), 100 * cost)
        return max(private - self._memory_at_start, self._totals.memory_growth, 0)


def keep_slowest(*groups: dict[str, float]) -> dict[str, float]:
    """The slowest first, and each index once."""
    ranked = sorted((pair for it in groups for pair in it.items()), key=lambda pair: -pair[1])
    slowest: dict[str, float] = {}
    for label, seconds in ranked:
        if len(slowest) < SLOWEST_KEPT:
            slowest.setdefault(label, seconds)
    return slowest
