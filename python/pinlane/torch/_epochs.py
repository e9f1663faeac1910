"""Opening an epoch with the very draws that torch makes, or taking up a saved one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterDataPipe, dataloader

from .._native import batch_seed
from ._messages import Position, Setup
from ._random import draw_seed
from ._sampling import Draws, Sampling


@dataclass
class Epoch:
    setup: Setup
    base_seed: int
    """For workers that start in this epoch."""
    indices: Iterator[Any]
    start: Position
    num_workers: int
    position: Callable[[], Position] = field(init=False)
    """Never refers to the iterator, whose workers stop when the user lets go of it."""
    finished: bool = False

    def __post_init__(self) -> None:
        self.freeze(self.start)

    def follow(self, position: Callable[[], Position]) -> None:
        self.position = position
        if isinstance(self.indices, Draws):
            self.indices.delivered = lambda: position().delivered

    def freeze(self, position: Position) -> None:
        self.follow(lambda: position)


@dataclass
class Resumption:
    """What a loaded state asks of the next epoch."""

    start: Position
    num_workers: int
    sampler: dict[str, Any] | None
    """`None` between two epochs."""
    shared_seed: int | None
    by_lightning: bool = False
    """Whether Lightning's Trainer loaded it."""


def fresh_seed(base_seed: int, epoch: int, occasion: int) -> int:
    """A base seed for workers that must not replay their predecessors' draws."""
    return batch_seed(base_seed, epoch, occasion) >> 2


class History:
    """What a loader carries from one epoch to the next."""

    def __init__(self, stateful: bool, seeds_batches: bool) -> None:
        self.next_epoch = 0
        self.first_seed: int | None = None
        self.base_seed = 0
        self.latest: Epoch | None = None
        """Kept only by a stateful loader."""
        self.resumption: Resumption | None = None
        self.sampler_may_be_spent = False
        self.habits: tuple[bool, bool] | None = None
        """Whether the workers of a resumed run persisted, and whether it had any. torch's draws
        depend on both, so later epochs follow that run, whatever this loader's own settings."""
        self._stateful, self._seeds_batches = stateful, seeds_batches

    def habits_of(self, loader: Any) -> tuple[bool, bool]:
        return self.habits or (bool(loader.persistent_workers), bool(loader.num_workers > 0))

    def open(self, loader: Any, is_new_iterator: bool, group: Any) -> Epoch:
        """`group` is the process group in which a DataPipe's seed is shared."""
        resumption = self.resumption
        start = _fit(resumption, loader) if resumption else Position()
        if resumption and resumption.sampler is not None:
            indices: Any = Draws.resume(Sampling(loader), resumption.sampler, start.delivered)
            self.sampler_may_be_spent = resumption.sampler["over"]
            shared_seed = resumption.shared_seed
            has_drawn = (
                start.delivered or start.ahead or (self.next_epoch and self.habits_of(loader)[0])
            )
            if has_drawn and not _is_stream(loader):
                self.base_seed = fresh_seed(self.base_seed, self.next_epoch, start.delivered)
        else:
            indices, shared_seed = self._draw(loader, is_new_iterator, group)
        setup = Setup(
            self.next_epoch, self.first_seed if self._seeds_batches else None, shared_seed
        )
        epoch = Epoch(setup, self.base_seed, indices, start, loader.num_workers)
        self.next_epoch += 1
        self.resumption = None
        self.latest = epoch if self._stateful else None
        return epoch

    def _draw(self, loader: Any, is_new_iterator: bool, group: Any) -> tuple[Any, int | None]:
        persistent, has_workers = self.habits_of(loader)

        def shared_seed() -> int | None:
            share: Any = dataloader._share_dist_seed
            return (
                share(loader.generator, group) if isinstance(loader.dataset, IterDataPipe) else None
            )

        def open_sampler() -> Iterator[Any]:
            may_be_spent, self.sampler_may_be_spent = self.sampler_may_be_spent, False
            if self._stateful:
                return Draws(Sampling(loader), may_be_spent)
            indices: Iterator[Any] = iter(loader._index_sampler)
            return indices

        keeps_seed = persistent and self.first_seed is not None
        if keeps_seed if self.habits else not is_new_iterator:
            # As in `_reset` of torch's persistent iterator.
            if is_new_iterator or self.resumption:
                self.base_seed = fresh_seed(self.base_seed, self.next_epoch, 0)
            return open_sampler(), shared_seed()
        # As in its constructor. With workers it ends in a `_reset`, whose shared seed is unused.
        seed = shared_seed()
        indices = iter(loader._index_sampler) if has_workers else open_sampler()
        self.base_seed = draw_seed(loader.generator)
        if self.first_seed is None:
            self.first_seed = self.base_seed
        if has_workers:
            indices = open_sampler()
            shared_seed()
        return indices, seed


def _is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def check_workers(resumption: Resumption, is_stream: bool, num_workers: int) -> None:
    if is_stream and resumption.sampler is not None and resumption.num_workers != num_workers:
        raise ValueError(
            f"the state is of an iterable dataset read with num_workers={resumption.num_workers}, "
            f"and cannot be resumed mid-epoch with num_workers={num_workers}"
        )


def _fit(resumption: Resumption, loader: Any) -> Position:
    """The saved position, for this many workers."""
    check_workers(resumption, _is_stream(loader), loader.num_workers)
    start, count = resumption.start, max(loader.num_workers, 1)
    if len(start.workers) == count:
        return start
    states = [] if _is_stream(loader) else [state for _, _, state in start.workers]
    workers = [(0, False, states[it % len(states)]) for it in range(count)] if states else []
    return start._replace(next_worker=start.next_worker % count, workers=workers)
