"""pinlane's DataLoader beside torch's, on the same datasets and settings.

    python benches/python/compare.py [--rounds N] [--seconds S] [--json] [CASE...]

The loaders take turns, so that a change in the machine's load touches all of them. Each is timed
with an idle consumer, and some of the batches of every turn are checked, outside the timing.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import pinlane.torch

WORKERS = 2
# Checked in full before and after each turn. It is also more than the workers prefetch, so that
# no turn is credited with batches that were made before it.
CHECKED_BATCHES = 6


class VariableTokens(workloads.Workload):
    """Sequences of 64 to 512 tokens."""

    name, batch_size, pool = "variable_tokens", 32, 1031

    def _generate(self, rng: np.random.Generator) -> None:
        lengths = rng.integers(64, 513, self.pool)
        self.rows = [self._wrap(rng.integers(1, 50_000, length, np.int64)) for length in lengths]

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.rows[index % self.pool], index

    def verify(self, batch: Any, indices: Any, full: bool = False) -> None:
        for got, want in zip(batch, pad([self[index] for index in indices]), strict=True):
            if not torch.equal(got, want):
                raise AssertionError(f"{self.name}: a batch differs")


def call_default(samples: list[Any]) -> Any:
    return default_collate(samples)


def stack(samples: list[Any]) -> Any:
    images, labels = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels)


def pad(samples: list[Any]) -> Any:
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


@dataclasses.dataclass(frozen=True)
class Case:
    workload: type[workloads.Workload]
    collate_fn: Callable[[list[Any]], Any] | None = None
    epoch_batches: int | None = None
    """For short epochs, whose workers do not persist."""


CASES = {name: Case(workload) for name, workload in workloads.WORKLOADS.items()} | {
    "images_u8+default_collate": Case(workloads.ImagesU8, call_default),
    "images_u8+stack": Case(workloads.ImagesU8, stack),
    "variable_tokens+pad": Case(VariableTokens, pad),
    "images_u8+short_epochs": Case(workloads.ImagesU8, epoch_batches=32),
}
LOADERS: dict[str, tuple[Any, int]] = {
    "pinlane": (pinlane.torch.DataLoader, WORKERS),
    "torch": (torch.utils.data.DataLoader, WORKERS),
    "torch, no workers": (torch.utils.data.DataLoader, 0),
}


def shared_bytes() -> int | None:
    """The machine's shared memory, where Linux tells it."""
    meminfo = Path("/proc/meminfo")
    lines = meminfo.read_text().splitlines() if meminfo.exists() else []
    return next((int(it.split()[1]) << 10 for it in lines if it.startswith("Shmem:")), None)


def endless(loader: Any) -> Iterator[tuple[int, Any]]:
    while True:
        yield from enumerate(loader)


def take_turn(cls: Any, workers: int, case: Case, dataset: Any, seconds: float) -> dict[str, float]:
    """Starts a loader, times it, and stops it."""
    size, shared_before = dataset.batch_size, shared_bytes()
    persistent = workers > 0 and case.epoch_batches is None
    loader = cls(
        dataset,
        size,
        num_workers=workers,
        collate_fn=case.collate_fn,
        persistent_workers=persistent,
    )

    def check(count: int) -> None:
        for _ in range(count):
            number, batch = next(batches)
            dataset.verify(batch, range(number * size, (number + 1) * size), full=True)

    started = time.perf_counter()
    batches = endless(loader)
    next(batches)
    first = time.perf_counter() - started
    check(CHECKED_BATCHES)
    # Whole epochs are timed, and otherwise what was prefetched during the check is not.
    skipped = case.epoch_batches - CHECKED_BATCHES - 1 if case.epoch_batches else CHECKED_BATCHES
    for _ in range(skipped):
        next(batches)

    count, step = 0, case.epoch_batches or 2 * WORKERS
    started, cpu_started = time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(step):
            next(batches)
        count += step
    result = {"rate": count / elapsed, "first_ms": 1e3 * first}
    result["consumer_us"] = 1e6 * (time.process_time() - cpu_started) / count
    check(CHECKED_BATCHES)
    if shared_before is not None:
        result["shared_mb"] = ((shared_bytes() or 0) - shared_before) / 1e6
    return result


def measure(case: Case, rounds: int, seconds: float) -> dict[str, dict[str, list[float]]]:
    size = case.workload.batch_size
    length = case.epoch_batches * size if case.epoch_batches else workloads.DEFAULT_LENGTH
    dataset = case.workload("torch", length)
    results: dict[str, dict[str, list[float]]] = {name: {} for name in LOADERS}
    for _ in range(rounds):
        for name, (cls, workers) in LOADERS.items():
            for key, value in take_turn(cls, workers, case, dataset, seconds).items():
                results[name].setdefault(key, []).append(value)
    return results


def spread(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 1
    low, median, high = (f"{it(values):,.{digits}f}" for it in (min, statistics.median, max))
    return f"{median} ({low}-{high})"


def table_row(name: str, results: dict[str, dict[str, list[float]]]) -> str:
    ours, theirs = (
        {key: statistics.median(values) for key, values in results[loader].items()}
        for loader in ("pinlane", "torch")
    )
    cells = [name, *(spread(results[loader]["rate"]) for loader in LOADERS)]
    cells.append(f"{ours['rate'] / theirs['rate']:.2f}x")
    for key in ("consumer_us", "first_ms", "shared_mb"):
        cells.append(f"{ours[key]:,.0f} / {theirs[key]:,.0f}" if key in ours else "-")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {' '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each loader (default 3)")
    parser.add_argument("--seconds", type=float, default=2, help="of one turn (default 2)")
    parser.add_argument(
        "--json", action="store_true", help="print every turn, a line for each case"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {' '.join(sorted(unknown))}")
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")

    torch.set_num_threads(1)
    if not arguments.json:
        print(f"torch {torch.__version__}, {os.cpu_count()} cores, {platform.platform()}")
        print(f"Batches/s with {WORKERS} workers: median (range) of {arguments.rounds} turns.")
        print("The last three columns are pinlane / torch; shared memory is read after the turn.\n")
        heads = [
            "case",
            *LOADERS,
            "gain",
            "consumer CPU, us/batch",
            "first batch, ms",
            "shared, MB",
        ]
        print(f"| {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) - 1)}")
    for name in arguments.cases or CASES:
        results = measure(CASES[name], arguments.rounds, arguments.seconds)
        row = json.dumps({"case": name, **results}) if arguments.json else table_row(name, results)
        print(row, flush=True)


if __name__ == "__main__":
    main()
