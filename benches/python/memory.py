"""The memory of a loader's whole process tree, with batch sizes that change, and when it is idle.

It needs none of the peers, so `python benches/python/memory.py` runs it alone.
"""

import gc
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from report import short, table, verdict

import pinlane.torch

MIB, BATCHES, SAMPLES = 1 << 20, 120, 4
# Named memory only, so that /dev/shm shows all that either loader shares.
LOADERS: dict[str, Any] = {
    "pinlane": partial(pinlane.torch.DataLoader, backing="shm"),
    "torch": torch.utils.data.DataLoader,
}
SIZES: dict[str, Callable[[int], float]] = {
    "constant, 32 MiB": lambda number: 32,
    "uniform, 4 to 64 MiB": lambda number: random.Random(number).uniform(4, 64),
    "log-normal around 16 MiB": lambda number: 16 * random.Random(number).lognormvariate(0, 0.8),
    "one in ten is 128 MiB, not 8": lambda number: 8 if number % 10 else 128,
    "growing from 1 to 64 MiB": lambda number: 1 + 63 * number / BATCHES,
    "shrinking from 64 to 1 MiB": lambda number: 64 - 63 * number / BATCHES,
}


class _Sized(torch.utils.data.Dataset[torch.Tensor]):
    """Its samples are views of one tensor, so that the batches are most of the memory."""

    def __init__(self, mib_of: Callable[[int], float], batches: int) -> None:
        self._lengths = [int(mib_of(number) * MIB / SAMPLES) for number in range(batches)]
        self._source = torch.ones(max(self._lengths), dtype=torch.uint8)

    def __len__(self) -> int:
        return SAMPLES * len(self._lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._source[: self._lengths[index // SAMPLES]]


def _shared_bytes() -> int:
    status = os.statvfs("/dev/shm")
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def _private_bytes(root: int) -> int:
    """The tree's share of anonymous memory, without the libraries' mapped files."""
    total = 0
    with suppress(psutil.Error, OSError, IndexError):
        for process in [psutil.Process(root), *psutil.Process(root).children(recursive=True)]:
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += int(rollup.partition("Pss_Anon:")[2].split()[0]) << 10
    return total


def _peaks(work: Callable[[], None]) -> tuple[int, int]:
    """The most shared memory that `work` takes in a new process, and the most memory in all."""
    process = multiprocessing.get_context("fork").Process(target=work)
    before, shared, private, looks = _shared_bytes(), 0, 0, 0
    gc.freeze()
    process.start()
    while process.is_alive():
        shared, looks = max(shared, _shared_bytes() - before), looks + 1
        if looks % 100 == 0:
            private = max(private, _private_bytes(process.pid or 0))
        time.sleep(0.002)
    if process.exitcode:
        raise RuntimeError(f"a turn failed; its exit code is {process.exitcode}")
    return shared, shared + private


def _run_epoch(loader: Any) -> None:
    """The consumer is the slow side, as in training, so that both loaders' queues are full."""
    for batch in loader:
        if batch[-1, -1] != 1:
            raise AssertionError("a batch differs")
        time.sleep(0.05)


def _train(cls: Any, mib_of: Callable[[int], float], batches: int, loaders: int) -> None:
    dataset = _Sized(mib_of, batches)
    kept = [cls(dataset, SAMPLES, num_workers=2) for _ in range(loaders)]
    for loader in kept:
        _run_epoch(loader)


def _compare(rounds: int, *job: Any) -> tuple[list[str], float]:
    """A row's cells, and the ratio of all memory."""
    (our_shared, ours), (their_shared, theirs) = (
        map(median, zip(*(_peaks(partial(_train, cls, *job)) for _ in range(rounds)), strict=True))
        for cls in LOADERS.values()
    )
    cells = [
        f"{short(our_shared / MIB)} / {short(their_shared / MIB)}",
        f"{short(ours / MIB)} / {short(theirs / MIB)}",
        f"{ours / theirs:.2f}x",
    ]
    return cells, ours / theirs


def _idle_row(sizes: list[int]) -> list[str]:
    """What stays a second after each of these loaders has had an epoch, and the largest pool."""
    before = _shared_bytes()
    options = {"num_workers": 2, "multiprocessing_context": "fork"}

    def make(mib: int) -> Any:
        return LOADERS["pinlane"](_Sized(lambda number: mib, 8), SAMPLES, **options)

    loaders = [make(mib) for mib in sizes]
    for loader in loaders:
        _run_epoch(loader)
    time.sleep(1)
    idle = _shared_bytes() - before
    largest = max(loader.stats()["peak_arena_bytes"] for loader in loaders)
    name = f"{len(sizes)}, with batches of {min(sizes)} to {max(sizes)} MiB"
    # In whole MiB, since Python's multiprocessing keeps a page of its own there.
    return [name, short(idle / MIB), short(largest / MIB), verdict(idle // MIB <= largest // MIB)]


def compare(rounds: int) -> None:
    jobs = {name: (mib_of, BATCHES, 1) for name, mib_of in SIZES.items()}
    jobs["21 loaders in turn, 4 MiB"] = (lambda number: 4, 6, 21)
    results = ((name, *_compare(rounds, *job)) for name, job in jobs.items())
    rows = ([name, *cells, verdict(ratio <= 1.3)] for name, cells, ratio in results)
    columns = ["batches", "shared", "in all", "ratio", "at most 1.3x"]
    table("Peak MiB of the whole process tree: pinlane / torch", columns, rows)
    columns = ["loaders", "together", "largest pool", "at most that"]
    table("Shared MiB of idle loaders", columns, [_idle_row([4, 16, 8] * 7)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare(1)
