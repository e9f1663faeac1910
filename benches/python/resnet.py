"""A short training run of ResNet-18 on generated images, with torch's loader and with pinlane's.

python benches/python/resnet.py [--compile] [--steps N]

`--compile` uses CUDA graphs (`mode="reduce-overhead"`), and first trains with a prefetch thread
that calls `next()` while the graphs are captured. It needs only torch and pinlane.
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import torch
from pinned import WAYS, Rows, attempt, describe
from report import short
from torch import nn

WARM_UP_STEPS = 5


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.second(self.first(features).relu()) + self.shortcut(features))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        convolution(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(Residual, itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


def prefetched(loader: Iterable[Any]) -> Iterator[Any]:
    """Yields batches while a thread keeps reading and dropping those of a second iterator."""
    batches, others, is_done = iter(loader), iter(loader), False

    def read() -> None:
        while not is_done:
            next(others)
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            yield from batches
        finally:
            is_done = True
            reading.result()


class Training:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.device = arguments, torch.device(arguments.device)
        self.dataset = Rows((3, arguments.side, arguments.side), torch.uint8, arguments.batch_size)
        self.model: Any = resnet18().to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        if arguments.compile:
            self.model = torch.compile(self.model, mode="reduce-overhead")

    def step(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and a checksum of what the model was given."""
        images, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.arguments.bfloat16):
            loss = nn.functional.cross_entropy(self.model(images / 255), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach(), images.sum() + labels.sum()

    def run(self, way: str, has_thread: bool) -> None:
        cls, options = WAYS[way]
        size, steps = self.dataset.batch_size, self.arguments.steps
        options = {**options, "device": self.device} if "device" in options else options
        loader = cls(self.dataset, size, num_workers=self.arguments.workers, **options)
        with closing(prefetched(loader) if has_thread else (it for it in loader)) as batches:
            results = [self.step(next(batches)) for _ in range(WARM_UP_STEPS)]
            results[-1][0].item()
            started = time.perf_counter()
            results += [self.step(next(batches)) for _ in range(steps)]
            loss = results[-1][0].item()
            rate = steps * size / (time.perf_counter() - started)
        self.verify([int(checksum) for _, checksum in results])
        name = way + ", beside a prefetch thread" * has_thread
        print(f"| {name} | {short(rate)} | {loss:.2f} | {describe(loader)} |", flush=True)

    def verify(self, checksums: list[int]) -> None:
        rows, size = self.dataset.rows, self.dataset.batch_size
        sums = torch.stack([row.sum() for row in rows]) + torch.arange(len(rows))
        indices = torch.arange(len(checksums) * size).view(-1, size) % len(rows)
        if checksums != sums[indices].sum(1).tolist():
            raise AssertionError("the model was given wrong values")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", default="cuda", help="cpu tries the script itself")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--side", type=int, default=224)
    arguments = parser.parse_args()
    is_gpu = arguments.device != "cpu"
    if is_gpu and not torch.cuda.is_available():
        parser.exit(77, "skipped: torch has no CUDA device\n")
    arguments.bfloat16 = is_gpu and torch.cuda.get_device_capability() >= (8, 0)

    name = torch.cuda.get_device_name() if is_gpu else "the CPU"
    print(f"torch {torch.__version__}, {name}, {arguments}\n")
    print("| loader | images/s | last loss | route |\n|---|--:|--:|---|")
    training = Training(arguments)
    runs = [("pinlane, pin_memory", True)] * arguments.compile + [(way, False) for way in WAYS]
    passed = [attempt(run[0], partial(training.run, *run)) for run in runs]
    parser.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
