"""Batches onto a real GPU: torch with `pin_memory=True` beside pinlane's ways.

python benches/python/pinned.py [--rounds N] [--seconds S]

It needs only torch and pinlane, so that it can run wherever the GPU is.
"""

import argparse
import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from report import short, spread

import pinlane.torch
from pinlane import _native

CHECKED_BATCHES = 4
WAYS: dict[str, tuple[Any, dict[str, Any]]] = {
    "torch, pin_memory": (torch.utils.data.DataLoader, {"pin_memory": True}),
    "pinlane, pin_memory": (pinlane.torch.DataLoader, {"pin_memory": True}),
    "pinlane, device": (pinlane.torch.DataLoader, {"device": "cuda"}),
}


class Rows(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Generated samples with their labels. They repeat after a prime number."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, batch_size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.rows = torch.randint(256, (521, *shape), dtype=dtype, generator=generator)
        self.batch_size = batch_size

    def __len__(self) -> int:
        return 1 << 24

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index % len(self.rows)], index % len(self.rows)

    def verify(self, number: int, rows: torch.Tensor, labels: torch.Tensor) -> None:
        wanted = (torch.arange(self.batch_size) + number * self.batch_size) % len(self.rows)
        if not (labels.cpu().equal(wanted) and rows.cpu().equal(self.rows[wanted])):
            raise AssertionError(f"batch {number} has wrong values")


def describe(loader: Any) -> str:
    stats = loader.stats() if hasattr(loader, "stats") else None
    if stats is None:
        return ""
    return f"{dict(stats['routes'])}, {stats['copied']} copied: {stats['route_reason']}"


def attempt(name: str, step: Callable[[], object]) -> bool:
    """Reports a failure and goes on, since the GPU may not be at hand a second time."""
    try:
        step()
    except Exception:
        print(f"FAILED: {name}\n{traceback.format_exc()}")
        return False
    return True


def take_turn(loader: Any, dataset: Rows, seconds: float) -> float:
    """Batches per second."""
    batches = enumerate(loader)

    def step() -> tuple[int, list[torch.Tensor]]:
        number, batch = next(batches)
        return number, [tensor.to("cuda", non_blocking=True) for tensor in batch]

    for _ in range(4 * loader.num_workers):
        step()
    torch.cuda.synchronize()
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        step()
        count += 1
    torch.cuda.synchronize()
    rate = count / (time.perf_counter() - started)
    for number, batch in [step() for _ in range(CHECKED_BATCHES)]:
        dataset.verify(number, *batch)
    return rate


def plain_copy_rate(dataset: Rows) -> float:
    """Batches per second from one pinned tensor, with no loader."""
    source, count = dataset.rows[: dataset.batch_size].pin_memory(), 50
    source.to("cuda")
    started = time.perf_counter()
    for _ in range(count):
        source.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def compare(name: str, way: str, dataset: Rows, arguments: argparse.Namespace) -> None:
    cls, options = WAYS[way]
    loader = cls(dataset, dataset.batch_size, num_workers=arguments.workers, **options)
    rates = [take_turn(loader, dataset, arguments.seconds) for _ in range(arguments.rounds)]
    share = median(rates) / plain_copy_rate(dataset)
    print(f"| {name} | {way} | {spread(rates)} | {share:.0%} | {describe(loader)} |", flush=True)


def time_fences() -> None:
    """What `next()` adds for each batch when it hands out the arena, on an idle device."""
    fencer, count = _native.Fencer(f"cuda:{torch.cuda.current_device()}"), 500
    kinds: dict[str, int | None] = {"one stream": torch.cuda.current_stream().cuda_stream}
    if fencer.has_context_fence():
        kinds["the whole context"] = None
    for kind, stream in kinds.items():
        started = time.perf_counter()
        for _ in range(count):
            fencer.record(stream).has_passed()
        micros = (time.perf_counter() - started) / count * 1e6
        print(f"Recording and polling a fence over {kind}: {short(micros)} µs")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(77, "skipped: torch has no CUDA device\n")

    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {arguments.workers} workers")
    passed = [attempt("fences", time_fences)]
    print(f"\nBatches/s on the device: median (range) of {arguments.rounds} turns.\n")
    print("| workload | loader | batches/s | of a plain copy | route |\n|---|---|--:|--:|---|")
    workloads = {
        "images": Rows((3, 224, 224), torch.uint8, 256),
        "tokens": Rows((512,), torch.int64, 32),
    }
    for name, dataset in workloads.items():
        for way in WAYS:
            passed.append(attempt(way, partial(compare, name, way, dataset, arguments)))
    parser.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
