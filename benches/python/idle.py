"""The CPU that a loader takes while nothing moves."""

import time
from functools import partial
from statistics import median
from typing import Any

import torch
import turns
from loaders import OURS, STOCK, WORKERS
from report import spread, table, verdict


class _Stalling:
    """The first worker takes `seconds` over its second sample."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return 4 * WORKERS

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self._seconds if index == WORKERS else 0)
        return torch.full((16,), index)


def _measure(cls: Any, waits: bool, seconds: float) -> turns.Figures:
    settle = 0.2
    batches = iter(cls(_Stalling(settle + seconds if waits else 0), num_workers=WORKERS))
    for _ in range(WORKERS):
        next(batches)
    watch = turns.Stopwatch()
    time.sleep(settle)
    watch.restart()
    time.sleep(0 if waits else seconds)
    batch = next(batches)
    wall, _, tree = watch.stop()
    if not batch.eq(WORKERS).all():
        raise AssertionError("a batch differs")
    return {"percent": 100 * tree / wall}


def compare(rounds: int, seconds: float) -> None:
    rows = []
    for state, waits in (("the consumer pauses", False), ("it waits for a stalled worker", True)):
        contenders = {
            name: partial(_measure, cls, waits, seconds)
            for name, cls in (("pinlane", OURS), ("torch", STOCK))
        }
        ours, theirs = (it["percent"] for it in turns.interleave(contenders, rounds).values())
        rows.append([state, spread(ours), spread(theirs), verdict(median(ours) < 1)])
    title = "Idle CPU of the whole tree, with the batch that ends the wait: % of a core"
    table(title, ["while", "pinlane", "torch", "under 1"], rows)
