"""`loader.report()`: whether its cure helps for five planted causes, and what measuring costs."""

import io
import mmap
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import turns
from PIL import Image
from workloads import Tiny

import pinlane
from pinlane._native import Stopwatch
from pinlane.torch import Cached, DataLoader, Report
from pinlane.torch._profiling import machine
from pinlane.torch._profiling.recorder import _INTERVAL, _SLOW_SECONDS
from pinlane.torch._worker import _Worker


class Waiting(torch.utils.data.Dataset[Any]):
    """Every `period`-th sample of 400 takes `seconds` to arrive, as over a network."""

    def __init__(self, seconds: float, period: int = 1) -> None:
        self.seconds, self.period = seconds, period

    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> int:
        if index % self.period == self.period // 2:
            time.sleep(self.seconds)
        return index


class Photos(torch.utils.data.Dataset[Any]):
    def __init__(self) -> None:
        pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> Any:
        return torch.tensor(np.asarray(Image.open(io.BytesIO(self.jpeg)).resize((128, 128))))


class Annotations(torch.utils.data.Dataset[Any]):
    def __init__(self, container: Callable[[Any], Any]) -> None:
        self.rows = container({"path": f"{n:0200}.jpg", "label": n} for n in range(1_200_000))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> int:
        return int(self.rows[index]["label"])


def _train(step_seconds: float, epochs: int, dataset: Any, **settings: Any) -> tuple[float, Report]:
    defaults = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(dataset, multiprocessing_context="fork", **defaults | settings)
    started = time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_seconds)
    return time.perf_counter() - started, loader.report()


def _case(cause: str, advice: str | None) -> tuple[float, Report]:
    """Runs the loop as planted or, given the report's advice, with that applied."""
    settings = {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", advice or "")}
    if cause == "a slow disk":
        return _train(0.005, 1, Waiting(0.01), **settings)
    if cause == "4 slow samples in 400":
        return _train(0.02, 1, Waiting(0.3, period=100), **settings)
    if cause == "decoding on every core":
        dataset = Cached(Photos()) if "Cached" in (advice or "") else Photos()
        workers = max(round(machine.cores()), 1)
        return _train(
            0, 2 + workers, dataset, **{"batch_size": 16, "num_workers": workers} | settings
        )
    if cause == "a large list":
        rows = Annotations(pinlane.SharedList if "SharedList" in (advice or "") else list)
        return _train(0.004, 1, rows, **{"batch_size": 2048, "shuffle": True} | settings)
    return _train(0.02, 1, Waiting(0.001), **settings)


CURES = {
    "a slow disk": "more_workers",
    "4 slow samples in 400": "prefetch",
    "decoding on every core": "cache",
    "a large list": "shared_list",
    "a slow training step": "none",
}


def _figures(cause: str, advice: str | None) -> Any:
    seconds, report = _case(cause, advice)
    return {"seconds": seconds, "report": report}


def _measuring_cost(seconds: float) -> turns.Figures:
    """One loader's workers switch every few milliseconds, so the machine's drift cancels out."""
    is_measured, answer = mmap.mmap(-1, 1), _Worker._answer
    # The first measures nothing. Its three empty calls are all that stays of measuring.
    idle = SimpleNamespace(start=bool, fetched=bool, stop=bool)
    stopwatches = idle, Stopwatch(_INTERVAL, _SLOW_SECONDS, 0)

    def switch_and_answer(worker: Any, order: Any) -> None:
        worker._recorder.stopwatch = stopwatches[is_measured[0]]
        answer(worker, order)

    _Worker._answer = switch_and_answer
    dataset = Tiny("torch")
    loader = DataLoader(dataset, dataset.batch_size, num_workers=2, multiprocessing_context="fork")
    batches, spent = iter(loader), [0.0, 0.0]
    for _ in range(5000):
        next(batches)
    while sum(spent) < seconds:
        for turn in random.sample((0, 1), 2):
            is_measured[0], started = turn, time.perf_counter()
            for _ in range(500):
                next(batches)
            spent[turn] += time.perf_counter() - started
    return {"cost": spent[1] / spent[0] - 1}


def compare(rounds: int, seconds: float) -> None:
    print(
        "\n| Planted cause | Cure named | Seconds | With the cure | Worker's growth, MB | With it |"
    )
    print("|---|---|--:|--:|--:|--:|")
    for cause, cure in CURES.items():
        before: Any = turns.take(partial(_figures, cause, None))
        report = before["report"]
        after: Any = turns.take(partial(_figures, cause, report.advice))
        named = report.cure + ("" if report.cure == cure else f" (WRONG: expected {cure})")
        times = [f"{it['seconds']:.2f}" for it in (before, after)]
        growths = [it["report"].memory_growth for it in (before, after)]
        sizes = ["" if it is None else f"{it / 1e6:.0f}" for it in growths]
        print(f"| {' | '.join([cause, named, *times, *sizes])} |", flush=True)

    # The turns are long enough for the workers to read their memory.
    costs = [turns.take(partial(_measuring_cost, 12 * seconds))["cost"] for _ in range(3 * rounds)]
    print(
        f"\ntiny: measuring costs {statistics.median(costs):.1%} "
        f"({min(costs):.1%} to {max(costs):.1%}, in {len(costs)} rounds)."
    )
