"""CPU time per batch for batches of many small Python objects, beside torch's loader.

python benches/python/objects.py
"""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import pinlane.torch

BATCHES, BATCH_SIZE, WIDTH = 200, 32, 256
WORDS = [f"a label that many samples share, number {number}" for number in range(16)]


def unchanged(samples: list[Any]) -> list[Any]:
    return samples


def scalars(index: int) -> list[Any]:
    return list(np.arange(index, index + WIDTH, dtype=np.float32))


def repeated_strings(index: int) -> list[str]:
    return [WORDS[index % len(WORDS)]] * WIDTH


def distinct_strings(index: int) -> list[str]:
    return [f"{index}/{column}" for column in range(WIDTH)]


CASES: dict[str, tuple[Callable[[int], Any], Any]] = {
    "NumPy scalars, not collated": (scalars, unchanged),
    "repeated strings": (repeated_strings, None),
    "repeated strings, not collated": (repeated_strings, unchanged),
    "distinct strings": (distinct_strings, None),
}


class Samples(torch.utils.data.Dataset[Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def cpu_seconds() -> float:
    """Of this process, and of the workers that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def milliseconds_per_batch(loader_class: Any, make: Callable[[int], Any], collate_fn: Any) -> float:
    before = cpu_seconds()
    options = {"collate_fn": collate_fn, "multiprocessing_context": "fork"}
    batches = sum(1 for _ in loader_class(Samples(make), BATCH_SIZE, num_workers=2, **options))
    return (cpu_seconds() - before) * 1000 / batches


def main() -> None:
    print("| Samples | torch, CPU ms | pinlane, CPU ms | Gain |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        theirs, ours = (
            min(milliseconds_per_batch(loader_class, *case) for _ in range(3))
            for loader_class in (torch.utils.data.DataLoader, pinlane.torch.DataLoader)
        )
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
