"""`pinlane.Queue` beside torch's queue and faster-fifo, from one process to another."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import faster_fifo
import numpy as np
import torch
import turns
from report import short, spread, table, verdict

import pinlane

_FORK = multiprocessing.get_context("fork")
_LARGE, _SMALL = 256 * 3 * 224 * 224, 4096
_QUEUES: dict[str, Callable[[int], Any]] = {
    "pinlane": pinlane.Queue,
    "torch": torch.multiprocessing.get_context("fork").Queue,
    # Its limit is in bytes, and this one is never reached.
    "faster-fifo": lambda _: faster_fifo.Queue(64 << 20),
}
# The item, its tensor's bytes, `maxsize`, the peer, how many items each moves, and the target.
_CASES = [
    ("38.5 MB tensor", _LARGE, 4, "torch", (120, 30), 5),
    ("4 KiB tensor", _SMALL, 0, "torch", (20_000, 1000), 15),
    ("4 KiB tensor", _SMALL, 64, "torch", (10_000, 1000), None),
    ("small tuple", 0, 0, "faster-fifo", (100_000, 50_000), 2),
]


def _measure(name: str, size: int, maxsize: int, count: int) -> turns.Figures:
    # torch keeps a descriptor for each tensor in the queue.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    items, go = _QUEUES[name](maxsize), _FORK.Semaphore(0)
    array = np.random.default_rng(0).integers(1, 256, size, np.uint8)

    def put() -> None:
        while go.acquire():
            for number in range(count):
                # A new tensor each time: torch would pass one that it has shared by reference.
                items.put((number, torch.from_numpy(array)) if size else (number, 0.5, "step"))

    def get_all() -> Any:
        go.release()
        for number in range(count):
            item = items.get()
            if item[0] != number:
                raise AssertionError(f"{name}: item {item[0]} came in the place of {number}")
        return item

    putter = _FORK.Process(target=put)
    putter.start()
    try:
        get_all()
        started = time.perf_counter()
        last = get_all()
        seconds = time.perf_counter() - started
    finally:
        putter.kill()
        putter.join()
    if not (np.array_equal(last[1], array) if size else last[1:] == (0.5, "step")):
        raise AssertionError(f"{name}: an item differs")
    return {"rate": count / seconds}


def compare(rounds: int) -> turns.Rates:
    rows, rates = [], {}
    for item, size, maxsize, peer, counts, target in _CASES:
        contenders = {
            name: partial(_measure, name, size, maxsize, count)
            for name, count in zip(("pinlane", peer), counts, strict=True)
        }
        ours, theirs = (it["rate"] for it in turns.interleave(contenders, rounds).values())
        if size == _LARGE:
            rates["queue"] = ours, theirs
        gain = median(ours) / median(theirs)
        aim = f"{target}x {verdict(gain >= target)}" if target else ""
        rows.append([item, str(maxsize), spread(ours), peer, spread(theirs), short(gain), aim])
    columns = ["item", "maxsize", "pinlane", "peer", "the peer's", "gain", "target"]
    table("A queue from one process to another: items/s", columns, rows)
    return rates
