"""The wait for an epoch's first batch, with and without `prefetch_epochs`."""

import time
from functools import partial
from statistics import median
from typing import Any

import torch
import turns
from loaders import OURS, STOCK, WORKERS
from report import spread, table, verdict
from torch.utils.data import DistributedSampler

_BATCH_SECONDS, _BATCHES, _EPOCHS = 0.2, 6, 3
# The workers keep up with this step, so only the start of an epoch makes it wait.
_STEP_SECONDS = 1.2 * _BATCH_SECONDS / WORKERS
# Waits that differ by less are alike: a hundredth of a batch.
_ALIKE_MS = 10 * _BATCH_SECONDS


class _Slow:
    def __len__(self) -> int:
        return _BATCHES

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(_BATCH_SECONDS)
        return torch.full((16,), index)


def _measure(cls: Any, epochs: list[int], **options: Any) -> turns.Figures:
    """The first epoch starts the workers, and is left out. A first wait includes `iter()`."""
    sampler: Any = DistributedSampler(range(_BATCHES), 1, 0)
    loader = cls(_Slow(), sampler=sampler, num_workers=WORKERS, persistent_workers=True, **options)
    first, others = [], []
    for epoch in epochs:
        sampler.set_epoch(epoch)
        got, waits, asked = [], [], time.perf_counter()
        for batch in loader:
            waits.append(1000 * (time.perf_counter() - asked))
            got.append(int(batch[0, 0]))
            time.sleep(_STEP_SECONDS)
            asked = time.perf_counter()
        if got != list(sampler):
            raise AssertionError("a batch differs")
        first.append(waits[0])
        others.append(median(waits[1:]))
    return {"first": median(first[1:]), "others": median(others[1:])}


def compare(rounds: int) -> None:
    in_turn, jumping = list(range(_EPOCHS)), [it**2 * 7 for it in range(_EPOCHS)]
    early = partial(_measure, OURS, seeding="batch", prefetch_epochs=True)
    contenders = {
        "torch": partial(_measure, STOCK, in_turn),
        "pinlane": partial(_measure, OURS, in_turn, seeding="batch"),
        "prefetch_epochs, guessed right": partial(early, in_turn),
        "prefetch_epochs, guessed wrong": partial(early, jumping),
    }
    rows = []
    for name, it in turns.interleave(contenders, rounds).items():
        is_alike = median(it["first"]) < median(it["others"]) + _ALIKE_MS
        judged = verdict(is_alike) if name.endswith("right") else ""
        rows.append([name, spread(it["first"]), spread(it["others"]), judged])
    title = f"Waits for 200 ms batches from {WORKERS} persistent workers: ms"
    table(title, ["loader", "an epoch's first", "the others", f"within {_ALIKE_MS:g} ms"], rows)
