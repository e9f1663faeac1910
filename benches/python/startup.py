"""How long the first batch takes when every worker has to start a new interpreter."""

import time
from functools import partial
from typing import Any

import torch
import turns
from loaders import OURS, STOCK
from report import gain, spread, table
from torch.utils.data import TensorDataset

_WORKERS, _BATCH_SIZE = 8, 64


def _measure(cls: Any) -> turns.Figures:
    dataset = TensorDataset(torch.arange(4096.0 * 16).view(-1, 16), torch.arange(4096))
    started = time.perf_counter()
    batches = iter(cls(dataset, _BATCH_SIZE, num_workers=_WORKERS, multiprocessing_context="spawn"))
    labels = [next(batches)[1]]
    first = time.perf_counter() - started
    labels += [next(batches)[1] for _ in range(_WORKERS - 1)]
    each = time.perf_counter() - started
    if not torch.cat(labels).equal(torch.arange(_WORKERS * _BATCH_SIZE)):
        raise AssertionError("a batch differs")
    return {"first": first, "each": each}


def compare(rounds: int) -> None:
    contenders = {"pinlane": partial(_measure, OURS), "torch": partial(_measure, STOCK)}
    ours, theirs = turns.interleave(contenders, rounds).values()
    table(
        f"Starting {_WORKERS} spawned workers: seconds",
        ["until", "pinlane", "torch", "torch's over ours", "no slower"],
        (
            [label, spread(ours[key]), spread(theirs[key]), *gain(theirs[key], ours[key], 1)]
            for key, label in (("first", "the first batch"), ("each", "a batch from each"))
        ),
    )
