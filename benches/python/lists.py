"""`SharedList` beside a plain list: how a worker grows, and what a read costs."""

import multiprocessing
import pickle
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import psutil
import turns
from loaders import OURS, STOCK, WORKERS
from report import short, spread, table, verdict
from workloads import SEED

import pinlane

_ITEMS, _BATCH_SIZE, _READS = 2_000_000, 2000, 200_000
_MB = 1e6


def _items() -> Iterator[dict[str, Any]]:
    for number in range(_ITEMS):
        yield {"path": f"images/{number:08}.jpg", "label": number % 1000, "weight": number / 7}


def _sum_labels(items: list[Any]) -> int:
    return sum(item["label"] for item in items)


def _private_bytes() -> list[int]:
    workers = sorted(it.pid for it in multiprocessing.active_children() if it.pid)
    return [psutil.Process(pid).memory_full_info().uss for pid in workers]


def _growth(cls: Any, build: Callable[[Iterator[Any]], Any]) -> turns.Figures:
    """The memory that only a worker maps, over a shuffled epoch. One on a single item starts it."""
    order = [0] * (2 * WORKERS * _BATCH_SIZE)
    options = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": _sum_labels}
    loader = cls(build(_items()), _BATCH_SIZE, sampler=order, **options)
    sum(loader)
    before = _private_bytes()
    order[:] = random.Random(SEED).sample(range(_ITEMS), _ITEMS)
    total = sum(loader)
    if total != _ITEMS // 1000 * sum(range(1000)) or len(before) != WORKERS:
        raise AssertionError("the epoch's items differ, or its workers were not found")
    return {"growth": max(now - then for now, then in zip(_private_bytes(), before, strict=True))}


def _reads(rounds: int) -> dict[str, list[float]]:
    """Seconds for a read at a random place, and for unpickling the same item from a list."""
    shared = pinlane.SharedList(_items())
    pickles, loads = [pickle.dumps(it, pickle.HIGHEST_PROTOCOL) for it in _items()], pickle.loads
    times: dict[str, list[float]] = {"read": [], "unpickle": []}
    for number in range(3 * rounds):
        places = random.Random(SEED + number).choices(range(_ITEMS), k=_READS)
        started = time.process_time()
        for place in places:
            read = shared[place]
        middle = time.process_time()
        for place in places:
            unpickled = loads(pickles[place])
        times["read"].append((middle - started) / _READS)
        times["unpickle"].append((time.process_time() - middle) / _READS)
        if read != unpickled:
            raise AssertionError("an item differs")
    return times


def compare(rounds: int) -> None:
    ways = {
        "torch, list": (STOCK, list),
        "torch, SharedList": (STOCK, pinlane.SharedList),
        "pinlane, SharedList": (OURS, pinlane.SharedList),
    }
    growth = {name: turns.take(partial(_growth, *way))["growth"] for name, way in ways.items()}
    table(
        f"A worker's growth in an epoch over {_ITEMS:,} small dicts",
        ["loader", "MB", "under 10"],
        (
            [name, short(it / _MB), verdict(it < 10 * _MB) if "SharedList" in name else ""]
            for name, it in growth.items()
        ),
    )
    times = _reads(rounds)
    cost = median(times["read"]) / median(times["unpickle"])
    table(
        "Reading one of those dicts at random: CPU ns",
        ["SharedList", "pickle.loads from a list of pickles", "at most 1.5x"],
        [[*(spread(it, 1e-9) for it in times.values()), f"{short(cost)}x, {verdict(cost <= 1.5)}"]],
    )
