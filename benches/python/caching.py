"""`Cached` beside no cache and beside stocaching, on JPEG photos."""

import contextlib
import gc
import io
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import turns
from loaders import OURS, STOCK, WORKERS
from report import short, spread, table, verdict
from stocaching import SharedCache
from torch.utils.data import DistributedSampler
from torchvision.transforms import v2
from workloads import SEED, Jpeg

import pinlane.torch

_SAMPLES, _SHAPE, _CROP, _RANKS = 1024, (3, 224, 224), 196, 2
_SAMPLE_BYTES = torch.Size(_SHAPE).numel()
_WARM_SECONDS = 0.3
_MIB = 1 << 20

_CROP_AND_FLIP = v2.Compose([v2.RandomCrop(_CROP), v2.RandomHorizontalFlip()])

Transform = Callable[[Any], Any] | None
Wrap = Callable[[Jpeg], Any]


def _augment(sample: Any) -> Any:
    return _CROP_AND_FLIP(sample[0]), sample[1]


class _Uncached:
    def __init__(self, photos: Jpeg) -> None:
        self.photos = photos
        self.transform: Transform = None

    def __len__(self) -> int:
        return len(self.photos)

    def sample(self, index: int) -> Any:
        return self.photos[index]

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.sample(index)) if self.transform else self.sample(index)


class _Stocached(_Uncached):
    """As stocaching's manual uses it. A hit is a view, and the label needs no cache."""

    def __init__(self, photos: Jpeg) -> None:
        super().__init__(photos)
        with contextlib.redirect_stdout(io.StringIO()):
            self.cache = SharedCache(1, len(photos), _SHAPE, torch.uint8)

    def sample(self, index: int) -> Any:
        image = self.cache.get_slot(index)
        if image is None:
            image = self.photos[index][0]
            self.cache.set_slot(index, image)
        return image, index


_CACHED, _PINLANE, _TORCH = "pinlane + Cached", "pinlane", "torch"
_PINLANE_PEER, _TORCH_PEER = "pinlane + stocaching", "torch + stocaching"
_WAYS: dict[str, tuple[Any, Wrap]] = {
    _TORCH: (STOCK, _Uncached),
    _PINLANE: (OURS, _Uncached),
    _TORCH_PEER: (STOCK, _Stocached),
    _PINLANE_PEER: (OURS, _Stocached),
    "torch + Cached": (STOCK, pinlane.torch.Cached),
    _CACHED: (OURS, pinlane.torch.Cached),
}


def _verify(photos: Jpeg, batch: Any, transform: Transform) -> None:
    """After `_augment`, the first image must be some crop of its photo, flipped or not."""
    if transform is None:
        return photos.verify(batch, batch[1].tolist())
    image, photo = batch[0][0], photos[int(batch[1][0])][0]
    places = range(_SHAPE[1] - _CROP + 1)
    crops = (photo[:, y : y + _CROP, x : x + _CROP] for y in places for x in places)
    flipped = image.flip(-1)
    if not any(crop.equal(image) or crop.equal(flipped) for crop in crops):
        raise AssertionError("an augmented image is no crop of its photo")


def _warm(
    cls: Any, dataset: Any, photos: Jpeg, transform: Transform, seconds: float
) -> turns.Figures:
    """Shuffled passes follow each other with no pause, as within one epoch of a large dataset."""
    dataset.transform = transform
    order = torch.utils.data.RandomSampler(dataset, num_samples=1 << 30)
    batches = iter(cls(dataset, photos.batch_size, sampler=order, num_workers=WORKERS))
    watch = turns.Stopwatch()
    for span in (_WARM_SECONDS, seconds):
        count, end = 0, time.perf_counter() + span
        watch.restart()
        while time.perf_counter() < end:
            for _ in range(WORKERS):
                batch = next(batches)
            count += WORKERS
    wall = watch.stop()[0]
    _verify(photos, batch, transform)
    return {"rate": count / wall}


def _first_epoch(cls: Any, wrap: Wrap, photos: Jpeg) -> turns.Figures:
    torch.manual_seed(SEED)
    watch = turns.Stopwatch()
    for batch in cls(wrap(photos), photos.batch_size, shuffle=True, num_workers=WORKERS):  # noqa: B007
        pass
    wall, _, tree = watch.stop()
    _verify(photos, batch, None)
    return {"seconds": wall, "cpu": tree}


def _ranks(cls: Any, wrap: Wrap, photos: Jpeg) -> turns.Figures:
    """The shared memory that stays once the ranks' loaders are gone, and their datasets are not."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(_RANKS + 1, timeout=120)

    def run(rank: int) -> None:
        dataset = wrap(photos)
        order = DistributedSampler(dataset, _RANKS, rank)
        for epoch in range(2):
            order.set_epoch(epoch)
            for batch in cls(dataset, photos.batch_size, sampler=order, num_workers=WORKERS):  # noqa: B007
                pass
        _verify(photos, batch, None)
        del batch
        gc.collect()
        barrier.wait()
        barrier.wait()

    before = turns.shared_bytes()
    ranks = [context.Process(target=run, args=(rank,)) for rank in range(_RANKS)]
    for process in ranks:
        process.start()
    barrier.wait()
    time.sleep(_WARM_SECONDS)
    kept = turns.shared_bytes() - before
    barrier.wait()
    for process in ranks:
        process.join()
    return {"kept": kept}


def _warm_rates(photos: Jpeg, rounds: int, seconds: float) -> list[dict[str, turns.Rounds]]:
    """Without a transform, and with one. Each turn inherits the caches, which are filled once."""
    datasets = {wrap: wrap(photos) for wrap in (_Uncached, _Stocached, pinlane.torch.Cached)}
    for wrap in (_Stocached, pinlane.torch.Cached):
        turns.take(partial(_fill, datasets[wrap]))
    return [
        turns.interleave(
            {
                name: partial(_warm, cls, datasets[wrap], photos, transform, seconds)
                for name, (cls, wrap) in _WAYS.items()
                if name != _PINLANE
            },
            rounds,
        )
        for transform in (None, _augment)
    ]


def _fill(dataset: Any) -> turns.Figures:
    return {"batches": sum(1 for _ in STOCK(dataset, Jpeg.batch_size, num_workers=WORKERS))}


def compare(rounds: int, seconds: float) -> turns.Rates:
    photos = Jpeg("torch", _SAMPLES)
    plain, augmented = _warm_rates(photos, rounds, seconds)
    first = turns.interleave(
        {name: partial(_first_epoch, *way, photos) for name, way in _WAYS.items()}, rounds
    )
    named = partial(pinlane.torch.Cached, name=f"benchmark-{time.time_ns()}")
    sharing = {name: _WAYS[name] for name in (_TORCH_PEER, _PINLANE_PEER)} | {
        _CACHED: (OURS, named)
    }
    memory = turns.interleave(
        {name: partial(_ranks, *it, photos) for name, it in sharing.items()}, 1
    )

    def cell(results: dict[str, turns.Rounds], name: str, figure: str, unit: float = 1) -> str:
        return spread(results[name][figure], unit) if name in results else ""

    def ratio(results: dict[str, turns.Rounds], figure: str, other: str) -> float:
        return median(results[_CACHED][figure]) / median(results[other][figure])

    columns = ["loader", "warm, batches/s", "with crop and flip", "first epoch, s", "its CPU, s"]
    table(
        f"Caching {_SAMPLES} JPEG photos, {short(_SAMPLES * _SAMPLE_BYTES / _MIB)} MiB decoded",
        [*columns, f"{_RANKS} ranks: cache, MiB", "peak with batches"],
        (
            [
                name,
                *(cell(it, name, "rate") for it in (plain, augmented)),
                *(cell(first, name, figure) for figure in ("seconds", "cpu")),
                *(cell(memory, name, figure, _MIB) for figure in ("kept", "shared")),
            ]
            for name in _WAYS
        ),
    )
    at_least = [
        (f"warm, over {_TORCH}", 60, ratio(plain, "rate", _TORCH)),
        (f"warm, over {_TORCH_PEER}", 6, ratio(plain, "rate", _TORCH_PEER)),
        (f"with crop and flip, over {_TORCH}", 14, ratio(augmented, "rate", _TORCH)),
        (f"with crop and flip, over {_PINLANE_PEER}", 1, ratio(augmented, "rate", _PINLANE_PEER)),
    ]
    at_most = [
        ("the first epoch's time, to no cache", 1.1, ratio(first, "seconds", _PINLANE)),
        ("ranks' cache, to one copy", 1.1, memory[_CACHED]["kept"][0] / (_SAMPLES * _SAMPLE_BYTES)),
    ]
    rows = [
        [it, f"at least {aim}x", f"{short(got)}x", verdict(got >= aim)] for it, aim, got in at_least
    ]
    rows += [
        [it, f"at most {aim}x", f"{short(got)}x", verdict(got <= aim)] for it, aim, got in at_most
    ]
    table(f"Targets of {_CACHED}", ["work", "target", "reached", ""], rows)
    return {
        row: (it[_CACHED]["rate"], it[_TORCH]["rate"])
        for row, it in (("cache", plain), ("cache+crop", augmented))
    }
