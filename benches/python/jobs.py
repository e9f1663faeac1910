"""The jobs that people run, with pinlane's loader and with torch's, given the same arguments."""

import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from typing import Any

import job_data as data
import torch
import turns
from loaders import OURS, PREFETCH, STOCK, WORKERS
from report import gain, short, spread, table
from workloads import SEED

_WARM_SECONDS = 0.2
_CHECKED_BATCHES = WORKERS * PREFETCH + 1


@dataclass(frozen=True)
class Job:
    dataset: Callable[[Path], Any]
    """It is given a folder for its files."""
    batch_size: int
    options: dict[str, Any] = field(default_factory=dict)
    target: float = 1
    """The gain over torch that is aimed at."""


_NO_WORKERS = {"num_workers": 0, "persistent_workers": False}
_NOT_COLLATED = {"collate_fn": data.unchanged}
JOBS = {
    "webdataset": Job(data.shards, 32, {"shuffle": False}),
    "text": Job(data.texts, 32, {"collate_fn": data.pad_lists}),
    "detection": Job(data.Detection, 4, {"collate_fn": data.transpose}),
    "tensors": Job(data.table, 256, target=20),
    "tensors+subset": Job(data.split_table, 256, target=20),
    "tensors+no_workers": Job(data.table, 256, _NO_WORKERS, 10),
    "tensors+subset+no_workers": Job(data.split_table, 256, _NO_WORKERS, 10),
    "text+no_workers": Job(data.texts, 32, {"collate_fn": data.pad_lists} | _NO_WORKERS),
    "pyg": Job(data.graphs, 32, {"collate_fn": data.join_graphs}),
    "scalars": Job(data.Scalars, 32),
    "scalars+not_collated": Job(data.Scalars, 32, _NOT_COLLATED),
    "strings": Job(data.repeated_strings, 32),
    "strings+not_collated": Job(data.repeated_strings, 32, _NOT_COLLATED),
    "strings+distinct": Job(data.DistinctStrings, 32),
    "objects": Job(data.Objects, 32, _NOT_COLLATED),
}


def _checksum(value: Any, crc: int = 0) -> int:
    crc = zlib.crc32(type(value).__name__.encode(), crc)
    if isinstance(value, torch.Tensor):
        layout = f"{value.dtype}{value.shape}".encode()
        return zlib.crc32(layout + value.numpy().tobytes(), crc)
    value = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(value, Mapping | list | tuple):
        return zlib.crc32(repr(value).encode(), crc)
    for item in value.items() if isinstance(value, Mapping) else value:
        crc = _checksum(item, crc)
    return crc


def _take_for(batches: Iterator[Any], seconds: float) -> int:
    taken, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        # Reading the clock costs a part of the smallest batches.
        count = WORKERS * (1 + taken // 512)
        for _batch in islice(batches, count):
            pass
        taken += count
    return taken


def measure(cls: Any, job: Job, dataset: Any, seconds: float) -> turns.Figures:
    torch.manual_seed(SEED)
    options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True} | job.options
    batches = chain.from_iterable(repeat(cls(dataset, job.batch_size, **options)))
    checksum = _checksum(list(islice(batches, _CHECKED_BATCHES)))
    watch = turns.Stopwatch()
    # Nothing is timed that was made before the start: the warm-up empties the prefetch.
    for _batch in islice(batches, _CHECKED_BATCHES):
        pass
    _take_for(batches, _WARM_SECONDS)
    watch.restart()
    count = _take_for(batches, seconds)
    wall, own, tree = watch.stop()
    return {"rate": count / wall, "consumer": own / count, "tree": tree / count, "sum": checksum}


def compare(names: Iterable[str], rounds: int, seconds: float) -> turns.Rates:
    rates: turns.Rates = {}

    def row(name: str) -> list[str]:
        job = JOBS[name]
        with tempfile.TemporaryDirectory() as folder:
            dataset = job.dataset(Path(folder))
            contenders = {
                loader: partial(measure, cls, job, dataset, seconds)
                for loader, cls in (("pinlane", OURS), ("torch", STOCK))
            }
            ours, theirs = turns.interleave(contenders, rounds).values()
        if len({*ours["sum"], *theirs["sum"]}) != 1:
            raise AssertionError(f"{name}: the loaders gave different batches")
        rates[name] = ours["rate"], theirs["rate"]
        cpu = [
            " / ".join(short(1e6 * median(it[key])) for key in ("tree", "consumer"))
            for it in (ours, theirs)
        ]
        saving = f"{short(median(theirs['tree']) / median(ours['tree']))}x"
        aim = [f"{job.target:g}x", *gain(*rates[name], job.target)]
        return [name, *map(spread, rates[name]), *aim, *cpu, saving]

    columns = ["job", "pinlane, batches/s", "torch", "target", "gain", ""]
    columns += ["pinlane, CPU us: all / consumer", "torch", "torch's CPU over ours"]
    table("Real jobs", columns, map(row, names))
    return rates
