"""Opening an epoch with the very draws that torch makes, or taking up a saved one."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe, dataloader

from .._native import Counters, Position, Progress, WorkerPosition, batch_seed
from . import _random
from ._draws import ENDED, Draws
from ._messages import Setup
from ._random import PrivateGlobals, draw_seed
from ._recorded_draws import RecordedDraws
from ._sampling import Sampling, rank


@dataclass
class Epoch:
    """It never refers to the iterator, whose workers stop when the user lets go of it."""

    setup: Setup
    base_seed: int
    """For workers that start in this epoch."""
    draws: Draws | None
    """`None` for a stream."""
    progress: Progress
    num_workers: int
    local_state: Callable[[bool], bytes | None] | None = None
    """The state of a dataset that is read in this process, given `without_latest`."""

    def position(self, without_latest: bool = False) -> Position:
        at = self.progress.position(without_latest)
        if self.local_state is None:
            return at
        reader = WorkerPosition(at.workers[0].batches, False, self.local_state(without_latest))
        return Position(at.delivered, at.ahead, 0, [reader])

    def count(self) -> int:
        """How many batches have been delivered. The end of a stream takes up numbers too."""
        at = self.progress.position()
        return at.delivered + len(at.ahead) if self.draws else sum(it.batches for it in at.workers)


@dataclass
class Resumption:
    """What a loaded state asks of the next epoch."""

    start: Position
    num_workers: int
    is_mid_epoch: bool
    sampler: dict[str, Any] | None = None
    shared_seed: int | None = None
    is_abandoned: bool = False
    """Whether the framework that loaded it counts the saved epoch as over."""
    untold_epochs: dict[str, int] | None = None
    """The samplers' epochs unless the user calls `set_epoch`. `None` if Lightning calls it."""

    def other_epochs(self, sampling: Sampling) -> dict[str, int]:
        """What the user has told the samplers, where that is not the saved epoch."""
        if self.sampler is None or self.untold_epochs is None:
            return {}
        saved, untold = self.sampler["epochs"], self.untold_epochs
        return {
            name: epoch
            for name, epoch in sampling.epochs().items()
            if epoch not in (saved.get(name, epoch), untold.get(name))
        }


class WorkerMode(NamedTuple):
    """torch's draws depend on both."""

    is_persistent: bool
    has_workers: bool

    def carry_over(self, position: Position) -> Position:
        """Workers that do not persist begin each epoch with the consumer's dataset."""
        keeps = self.is_persistent or not self.has_workers
        return position.carried_over() if keeps else Position()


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
        self.private_globals = PrivateGlobals()
        self.saved_mode: WorkerMode | None = None
        """That of a resumed run. Later epochs follow it, whatever this loader's own settings."""
        self._stateful, self.seeds_batches = stateful, seeds_batches

    def mode_of(self, loader: Any) -> WorkerMode:
        own = WorkerMode(bool(loader.persistent_workers), bool(loader.num_workers > 0))
        return self.saved_mode or own

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """An `iter()` that fails or is interrupted uses up neither an epoch nor a loaded state."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def open(
        self,
        loader: Any,
        counters: Counters,
        group: Any,
        is_new_iterator: bool,
        carried: Position | None = None,
    ) -> Epoch:
        """`group` shares a DataPipe's seed. `carried` is where persistent workers stand."""
        sampling = Sampling(loader)
        if self.resumption and (told := self.resumption.other_epochs(sampling)):
            self._leave_saved_epoch(loader, sampling, self.resumption, told)
        resumption = self.resumption
        start = _fit(resumption, loader) if resumption else carried or Position()
        draws: Draws | None = None
        if resumption and resumption.is_mid_epoch:
            shared_seed = resumption.shared_seed
            if resumption.sampler is not None:
                draws = self._resume_draws(loader, sampling, resumption.sampler, start)
        else:
            draw = functools.partial(self._draw, loader, sampling, is_new_iterator, group)
            draws, shared_seed = self.private_globals.call(draw)
        seed = self.first_seed if self.seeds_batches else None
        size = getattr(sampling.index_sampler, "batch_size", 1) if loader._auto_collation else None
        setup = Setup(self.next_epoch, seed, shared_seed, None if draws else size, rank())
        progress = Progress(start, loader.num_workers, counters)
        if isinstance(draws, RecordedDraws):
            draws.settled = progress.settled
        epoch = Epoch(setup, self.base_seed, draws, progress, loader.num_workers)
        self.latest, self.next_epoch, self.resumption = (
            epoch if self._stateful else None,
            self.next_epoch + 1,
            None,
        )
        return epoch

    def _leave_saved_epoch(
        self, loader: Any, sampling: Sampling, resumption: Resumption, told: dict[str, int]
    ) -> None:
        """Ends the sampler as the loop that saved the state did, unless batches are left."""
        saved, start = resumption.sampler, resumption.start
        assert saved is not None
        generators = _random.snapshot(sampling.generators)
        self.private_globals = copy.deepcopy(self.private_globals)
        try:
            draws = self._resume_draws(loader, sampling, saved, start)
            is_over = draws.get(start.delivered) is ENDED
        finally:
            sampling.set_epochs(told)
        if not is_over:
            _random.restore(sampling.generators, generators)
            old, new = next((saved["epochs"][name], epoch) for name, epoch in told.items())
            raise ValueError(
                f"the state is from inside the sampler's epoch {old}, after {start.delivered} "
                f"batches, but the sampler was told set_epoch({new}), so the rest would be lost. "
                f"Go on with set_epoch({old}). To skip the rest on purpose, call set_epoch({old}) "
                f"and iter(loader) once, and then set_epoch({new})"
            )
        carried = self.mode_of(loader).carry_over(start)
        self.resumption = Resumption(carried, resumption.num_workers, is_mid_epoch=False)
        self.next_epoch += 1

    def _resume_draws(
        self, loader: Any, sampling: Sampling, saved: dict[str, Any], start: Position
    ) -> Draws:
        has_gaps = bool(start.ahead)
        draws = RecordedDraws.resume(
            sampling, self.private_globals, saved, start.delivered, has_gaps
        )
        self.sampler_may_be_spent = saved["over"]
        if start.delivered or has_gaps or (self.next_epoch and self.mode_of(loader).is_persistent):
            self.base_seed = fresh_seed(self.base_seed, self.next_epoch, start.delivered)
        return draws

    def _draw(
        self, loader: Any, sampling: Sampling, is_new_iterator: bool, group: Any
    ) -> tuple[Draws | None, int | None]:
        mode = self.mode_of(loader)

        def shared_seed() -> int | None:
            share: Any = dataloader._share_dist_seed
            return (
                share(loader.generator, group) if isinstance(loader.dataset, IterDataPipe) else None
            )

        def open_sampler() -> Draws | None:
            may_be_spent, self.sampler_may_be_spent = self.sampler_may_be_spent, False
            if is_stream(loader):
                return None
            if self._stateful:
                return RecordedDraws(sampling, self.private_globals, may_be_spent).begin()
            return Draws(sampling, self.private_globals).begin()

        keeps_seed = mode.is_persistent and self.first_seed is not None
        if keeps_seed if self.saved_mode else not is_new_iterator:
            # As in `_reset` of torch's persistent iterator.
            if is_new_iterator or self.resumption:
                self.base_seed = fresh_seed(self.base_seed, self.next_epoch, 0)
            return open_sampler(), shared_seed()
        # As in its constructor. With workers it ends in a `_reset`, whose shared seed is unused.
        seed, draws = shared_seed(), None
        if mode.has_workers:
            iter(loader._index_sampler)
        else:
            draws = open_sampler()
        self.base_seed = draw_seed(loader.generator)
        if self.first_seed is None:
            self.first_seed = self.base_seed
        if mode.has_workers:
            draws = open_sampler()
            shared_seed()
        return draws, seed


def is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def check_workers(resumption: Resumption, is_iterable: bool, num_workers: int) -> None:
    saved = resumption.num_workers
    if is_iterable and resumption.is_mid_epoch and saved != num_workers:
        raise ValueError(
            f"the state is of an iterable dataset read with num_workers={saved}, "
            f"and cannot be resumed mid-epoch with num_workers={num_workers}"
        )
    workers = resumption.start.workers
    if any(it.state for it in workers) and len(workers) != max(num_workers, 1):
        raise ValueError(
            f"the state holds the dataset's own state for each of num_workers={saved}, which "
            f"cannot be shared out among num_workers={num_workers}: resume with as many"
        )


def _fit(resumption: Resumption, loader: Any) -> Position:
    """The saved position, for this many workers."""
    check_workers(resumption, is_stream(loader), loader.num_workers)
    start = resumption.start
    if len(start.workers) == max(loader.num_workers, 1):
        return start
    return Position(start.delivered, start.ahead, start.next_worker)
