"""Batches onto a real GPU: torch with `pin_memory=True` beside pinlane's two ways.

python benches/python/pinned.py [--rounds N] [--seconds S] [WORKLOAD...]
"""

import argparse
import os
import time
from typing import Any

import torch
import workloads
from report import spread
from torch.utils._pytree import tree_map

import pinlane.torch

CHECKED_BATCHES = 6
WAYS: dict[str, tuple[Any, dict[str, Any]]] = {
    "torch, pin_memory": (torch.utils.data.DataLoader, {"pin_memory": True}),
    "pinlane, pin_memory": (pinlane.torch.DataLoader, {"pin_memory": True}),
    "pinlane, device": (pinlane.torch.DataLoader, {"device": "cuda"}),
}


def take_turn(
    cls: Any, options: dict[str, Any], dataset: Any, workers: int, seconds: float
) -> float:
    size = dataset.batch_size
    batches = enumerate(cls(dataset, size, num_workers=workers, **options))

    def step() -> tuple[int, Any]:
        number, batch = next(batches)
        return number, tree_map(lambda tensor: tensor.to("cuda", non_blocking=True), batch)

    for _ in range(4 * workers):
        step()
    torch.cuda.synchronize()
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        step()
        count += 1
    torch.cuda.synchronize()
    rate = count / (time.perf_counter() - started)
    for number, batch in [step() for _ in range(CHECKED_BATCHES)]:
        dataset.verify(tree_map(torch.Tensor.cpu, batch), range(number * size, (number + 1) * size))
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["images_u8", "tokens"])
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(77, "skipped: torch has no CUDA device\n")

    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {arguments.workers} workers")
    print(f"Batches/s on the device: median (range) of {arguments.rounds} turns.\n")
    print(f"| workload | {' | '.join(WAYS)} |\n|---|{'--:|' * len(WAYS)}")
    for name in arguments.workloads:
        dataset = workloads.make(name)
        rates: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(arguments.rounds):
            for way, (cls, options) in WAYS.items():
                rates[way].append(
                    take_turn(cls, options, dataset, arguments.workers, arguments.seconds)
                )
        print(f"| {name} | {' | '.join(map(spread, rates.values()))} |", flush=True)


if __name__ == "__main__":
    main()
