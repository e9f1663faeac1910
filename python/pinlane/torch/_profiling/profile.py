"""A loader's measurements, over all its iterators."""

import functools
import math
import re
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from ..._native import Counters
from .._sampling import Sampling
from . import journal, machine
from .advice import Facts, advise
from .board import Board, BoardView, slots_of
from .recorder import SLOT_BYTES, Recorder, Totals, keep_slowest, read_slot
from .report import Report

_LARGE_LIST = 50_000
_MOST_DATASETS_SEARCHED = 32
_COUNTERS = ("batches", "wait_seconds", "busy_seconds")


class _Sum:
    """The figures of several boards."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.slowest: dict[str, float] = {}
        self.starts, self.starting, self.forking = 0, 0.0, 0.0

    def plus(self, memory: Any, is_forked: bool) -> "_Sum":
        result, start = _Sum(), 0.0
        vars(result).update(vars(self))
        for totals, slowest in map(read_slot, slots_of(memory)):
            result.totals = result.totals.plus(totals)
            result.slowest = keep_slowest(result.slowest, slowest)
            start = max(start, totals.start)
        result.starts += bool(start)
        result.starting += start
        result.forking += start * is_forked
        return result

    def joined(self, other: "_Sum") -> "_Sum":
        result = _Sum()
        result.totals = self.totals.plus(other.totals)
        result.slowest = keep_slowest(self.slowest, other.slowest)
        result.starts = self.starts + other.starts
        result.starting = self.starting + other.starting
        result.forking = self.forking + other.forking
        return result


class Profile:
    """It refers to neither the loader nor its dataset, so it can be kept until the program ends."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._name: str | None = None
        self._place = ""
        self._workers = self._prefetch = self._iterators = 0
        self._epoch_batches: int | None = None
        self._large_list: str | None = None
        self._can_cache = False
        self._local_slot = bytearray(SLOT_BYTES)
        self._local = Recorder(memoryview(self._local_slot))
        self._boards: list[BoardView] = []
        self._closed = _Sum()

    def local_recorder(self, loader: Any) -> Recorder:
        """For a new iterator without workers."""
        self._observe(loader)
        self._local.open(loader.dataset, loader._auto_collation)
        return self._local

    def open_board(self, loader: Any, is_forked: bool) -> Board:
        """For new workers."""
        self._observe(loader)
        board = Board(self._workers, is_forked, shows_stacks=bool(loader.timeout))
        earlier, self._boards = self._boards, [BoardView(board)]
        for view in earlier:
            if view.is_final:
                self._closed = self._closed.plus(view.slots, view.is_forked)
            else:
                self._boards.append(view)
        return board

    def _observe(self, loader: Any) -> None:
        self._workers = int(loader.num_workers)
        self._prefetch = int(loader.prefetch_factor) if loader.num_workers else 0
        self._iterators += 1
        if self._name is None:
            self._name, self._place = journal.name_of(loader), journal.place_of_caller()
            self._epoch_batches = _plain_length(loader)
            datasets = _datasets_in(loader.dataset)
            self._large_list = _large_list(datasets)
            is_cached = any(type(it).__name__ == "Cached" for it in datasets.values())
            self._can_cache = not is_cached and not isinstance(loader.dataset, IterableDataset)
            settings = self._workers, self._prefetch, self._epoch_batches
            journal.add(self, (self._place, self._name, *settings), self._report_on)

    def _sum(self) -> _Sum:
        found = self._closed.plus(self._local_slot, False)
        for view in self._boards:
            found = found.plus(view.slots, view.is_forked)
        return found

    def report(self) -> Report:
        return self._report_on([self])

    def _report_on(self, profiles: list["Profile"]) -> Report:
        """They are this one and any others of the same settings."""
        found = functools.reduce(_Sum.joined, map(Profile._sum, profiles))
        readings, totals = [it._counters.read() for it in profiles], found.totals
        stats = {key: sum(it[key] for it in readings) for key in _COUNTERS}
        iterators = sum(it._iterators for it in profiles)
        # Workers make batches that are never delivered, and have not yet counted their latest.
        delivered = stats["batches"] / (totals.batches or 1)
        # The latest may be far quicker than the average.
        work = totals.dataset + totals.collate + totals.send
        scale = min(delivered, 1 + totals.unseen / (work or 1))
        # Forked workers start inside `iter()`. Others start while the first batch is awaited.
        waited = max(stats["wait_seconds"] + found.forking, found.starting)
        facts = Facts(
            batches=stats["batches"],
            samples=totals.samples * delivered,
            workers=self._workers,
            prefetch=self._prefetch,
            cores=machine.cores(),
            waited=waited - found.starting,
            trained=stats["busy_seconds"],
            starting=found.starting,
            starts=found.starts,
            dataset=totals.dataset * scale,
            collate=totals.collate * scale,
            send=totals.send * scale,
            blocked=totals.blocked * scale,
            slowest_batch=totals.slowest_batch,
            memory_growth=int(totals.memory_growth) if totals.memory_growth >= 0 else None,
            large_list=self._large_list,
            can_cache=self._can_cache,
            epoch_batches=self._epoch_batches or math.ceil(stats["batches"] / (iterators or 1)),
            iterators=iterators,
            loaders=len(profiles),
        )
        cure, advice = advise(facts)
        return Report(
            name=self._name or "DataLoader",
            place=self._place,
            loaders=facts.loaders,
            batches=facts.batches,
            workers=facts.workers,
            routes=dict(sum((Counter(it["routes"]) for it in readings), Counter())),
            wait_share=waited / (waited + facts.trained) if waited else 0.0,
            wait_seconds=waited,
            start_seconds=facts.starting,
            dataset_seconds=facts.dataset,
            collate_seconds=facts.collate,
            send_seconds=facts.send,
            slowest=[(_as_index(label), took) for label, took in found.slowest.items()],
            memory_growth=facts.memory_growth,
            cure=cure,
            advice=advice,
        )


def _plain_length(loader: Any) -> int | None:
    """The batches in an epoch, if it is harmless to ask."""
    sampling = Sampling(loader)
    with suppress(TypeError, NotImplementedError):
        return len(sampling.index_sampler) if sampling.has_plain_length else None
    return None


def _as_index(label: str) -> int | str:
    return int(label) if re.fullmatch(r"-?[0-9]+", label) else label


def _attributes(obj: Any) -> dict[str, Any]:
    """Runs none of the object's own code."""
    has_any = type(obj).__dictoffset__ and not issubclass(type(obj), type)
    return dict(object.__getattribute__(obj, "__dict__")) if has_any else {}


def _datasets_in(dataset: Any) -> dict[str, Any]:
    """The dataset and those that it wraps, by their paths."""
    found: dict[str, Any] = {}
    queue = deque([("dataset", dataset)])
    while queue and len(found) < _MOST_DATASETS_SEARCHED:
        path, outer = queue.popleft()
        found[path] = outer
        parts = {f"{path}.{name}": value for name, value in _attributes(outer).items()}
        if type(outer) is ConcatDataset:
            parts |= {f"{path}.datasets[{at}]": it for at, it in enumerate(outer.datasets[:8])}
        queue.extend(pair for pair in parts.items() if issubclass(type(pair[1]), Dataset))
    return found


def _large_list(datasets: dict[str, Any]) -> str | None:
    """The path of the longest list, tuple or dict, if it is long enough to matter."""
    values = dict(datasets)
    for path, dataset in datasets.items():
        values |= {f"{path}.{name}": value for name, value in _attributes(dataset).items()}
    lengths = {path: len(it) for path, it in values.items() if type(it) in (list, tuple, dict)}
    longest = max(lengths, key=lengths.__getitem__, default=None)
    return longest if longest and lengths[longest] >= _LARGE_LIST else None
