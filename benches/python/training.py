"""A real training run on the CPU: JPEG files, torchvision's transforms and a small model."""

import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import turns
from loaders import OURS, STOCK, WORKERS
from PIL import Image
from report import short, spread, table
from throughput import NO_WORKERS, PINLANE, TORCH
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from workloads import SEED, Jpeg

import pinlane.torch

_CACHED = "pinlane + Cached"
_FILES, _EPOCHS, _BATCH_SIZE, _SIDE = 384, 3, 32, 128
_CLASSES = ("red", "green", "blue")


def _write_photos(root: Path) -> None:
    """A class is a faint tint, so that there is something to learn."""
    rng = np.random.default_rng(SEED)
    for number in range(_FILES):
        label = number % len(_CLASSES)
        pixels = np.array(Image.open(io.BytesIO(Jpeg.photo(rng))))
        pixels[..., label] = np.minimum(pixels[..., label], 225) + 30
        (root / _CLASSES[label]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / _CLASSES[label] / f"{number}.jpg", quality=90)


def _model() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 4), (16, 32, 2), (32, 64, 2)):
        convolution = nn.Conv2d(inputs, outputs, stride + 1, stride, stride // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(_CLASSES))]
    return nn.Sequential(*layers, *head)


def _train(cls: Any, workers: int, make_dataset: Callable[[], Any]) -> turns.Figures:
    torch.manual_seed(SEED)
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    watch = turns.Stopwatch()
    dataset = make_dataset()
    loader = cls(dataset, _BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0)
    losses, stepping = [], 0.0
    for _ in range(_EPOCHS):
        for images, labels in loader:
            started = time.perf_counter()
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            stepping += time.perf_counter() - started
    wall, own, tree = watch.stop()
    return {
        "rate": _EPOCHS * _FILES / wall,
        "loading": 100 * (1 - stepping / wall),
        "tree": 1e3 * tree / len(losses),
        "consumer": 1e3 * own / len(losses),
        "loss": float(np.mean(losses[-len(loader) :])),
    }


def compare(rounds: int) -> turns.Rates:
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(_SIDE),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    with tempfile.TemporaryDirectory() as root:
        _write_photos(Path(root))
        plain = partial(ImageFolder, root, transform)

        def cached() -> Any:
            """It starts empty, and keeps the whole decoded photos."""
            return pinlane.torch.Cached(ImageFolder(root), lambda it: (transform(it[0]), it[1]))

        ways = {
            _CACHED: (OURS, WORKERS, cached),
            PINLANE: (OURS, WORKERS, plain),
            TORCH: (STOCK, WORKERS, plain),
            NO_WORKERS: (STOCK, 0, plain),
        }
        contenders = {name: partial(_train, *way) for name, way in ways.items()}
        results = turns.interleave(contenders, rounds)
    if len({loss for name in (_CACHED, PINLANE, TORCH) for loss in results[name]["loss"]}) != 1:
        raise AssertionError(f"the same seed gave different losses: {results}")
    figures = ("rate", "loading", "tree", "consumer")
    table(
        f"Training on the CPU: {_EPOCHS} epochs of {_FILES} JPEG files, cropped to {_SIDE} pixels",
        ["loader", "images/s", "% of time loading", "CPU ms/batch", "consumer's", "last loss"],
        (
            [name, *(spread(it[key]) for key in figures), f"{it['loss'][0]:.6f}"]
            for name, it in results.items()
        ),
    )
    print()
    for name in (PINLANE, _CACHED):
        gain = median(results[name]["rate"]) / median(results[TORCH]["rate"])
        print(f"{name} trains {short(gain)}x as fast as torch's loader, to the very same loss.")
    return {
        row: (results[name]["rate"], results[TORCH]["rate"])
        for row, name in (("training", PINLANE), ("training+cache", _CACHED))
    }
