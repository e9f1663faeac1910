"""One case: the rate and the costs of every loader."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import loaders
import turns
from batching import Batches
from cases import Case
from loaders import OURS, STOCK, WORKERS
from workloads import Workload

PINLANE, TORCH, NO_WORKERS = "pinlane", "torch", "torch, no workers"

# As many as the workers prefetch, and the one in hand.
_CHECKED_BATCHES = WORKERS * loaders.PREFETCH + 1
_WARM_SECONDS = 0.25
# Long enough for any loader to fill its prefetch, as it does under a slow consumer.
_FILL_SECONDS = 0.3
# The trial's runner-up goes on too if it reached this share of the best rate.
_CLOSE = 0.8

Epochs = Callable[[], Iterable[Any]]


class Result(NamedTuple):
    rounds: dict[str, turns.Rounds]
    trial: dict[str, float]
    """Each other loader's rate in one short turn. The fastest go on to the rounds."""


def _endless(epochs: Epochs) -> Iterator[tuple[int, Any]]:
    while True:
        yield from enumerate(epochs())


def _time(
    epochs: Epochs, case: Case, dataset: Workload, seconds: float, fills: bool = False
) -> turns.Figures:
    size = dataset.batch_size
    step = case.epoch_batches or WORKERS
    held: tuple[int, Any]

    def take(count: int, seconds: float = 0) -> int:
        """At least `count` batches, and then whole steps. It keeps the last, as a loop does."""
        nonlocal held
        taken, end = 0, time.perf_counter() + seconds
        while count:
            for _ in range(count):
                held = next(stream)
            taken += count
            # Reading the clock costs a part of the smallest batches.
            count = step * (1 + taken // 512) if time.perf_counter() < end else 0
        return taken

    with closing(_endless(epochs)) as stream:
        started = time.perf_counter()
        take(1)
        first = time.perf_counter() - started
        watch = turns.Stopwatch()
        # Nothing is timed that was made before the start: the warm-up empties the prefetch.
        if case.epoch_batches:
            take(step - 1)
        else:
            take(_CHECKED_BATCHES, _WARM_SECONDS)
        watch.restart()
        count = take(step, seconds)
        wall, own, tree = watch.stop()
        for _ in range(_CHECKED_BATCHES):
            number, batch = held
            dataset.verify(batch, range(number * size, (number + 1) * size), full=True)
            del batch
            take(1)
        time.sleep(_FILL_SECONDS if fills else 0)
    return {"rate": count / wall, "first": first, "consumer": own / count, "tree": tree / count}


def _peers(case: Case, dataset: Workload) -> dict[str, Callable[[float], turns.Figures]]:
    """Every way of every peer, to be given the seconds to time."""
    import peers

    batches = Batches(dataset if case.collate_fn else case.dataset("numpy"), case.collate_fn)
    return {
        f"{peer} ({way})": partial(
            _time, partial(peers.epoch_of_tensors, epoch, batches), case, dataset
        )
        for peer in peers.PEERS
        for way, epoch in peers.ways(peer, batches).items()
    }


def compare(case: Case, rounds: int, seconds: float, with_peers: bool) -> Result:
    dataset = case.dataset("torch")

    def torch_like(cls: Any, workers: int, seconds: float) -> turns.Figures:
        loader = cls(
            dataset,
            dataset.batch_size,
            num_workers=workers,
            collate_fn=case.collate_fn,
            persistent_workers=workers > 0 and not case.epoch_batches,
        )
        return _time(lambda: loader, case, dataset, seconds, fills=workers > 0)

    contenders: dict[str, turns.Turn] = {
        PINLANE: partial(torch_like, OURS, WORKERS, seconds),
        TORCH: partial(torch_like, STOCK, WORKERS, seconds),
    }
    trial = {}
    if with_peers and case.peer_target:
        ways = {NO_WORKERS: partial(torch_like, STOCK, 0), **_peers(case, dataset)}
        trial = {way: turns.take(partial(it, seconds / 2))["rate"] for way, it in ways.items()}
        first, second = sorted(trial, key=trial.__getitem__, reverse=True)[:2]
        finalists = [first, second] if trial[second] > _CLOSE * trial[first] else [first]
        contenders |= {way: partial(ways[way], seconds) for way in finalists}
    return Result(turns.interleave(contenders, rounds), trial)
