"""A sampler's epoch, recorded so that another process can take it up."""

import copy
import inspect
import pickle
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler

from . import _random
from ._keepers import has_state, is_same, undo_restart

# How many of a sampler's states may pile up before those of delivered batches are dropped.
_SPARE_MARKS = 64


def _wrapped(sampler: Any) -> Any:
    """The sampler that this one draws from. Accelerate's shards call it `batch_sampler`."""
    inner = getattr(sampler, "batch_sampler", None)
    return getattr(sampler, "sampler", None) if inner is None else inner


def _shards(sampler: Any) -> int:
    """How many ranks take turns at its batches: torch's name for that, or Accelerate's."""
    name = "num_replicas" if isinstance(sampler, DistributedSampler) else "num_processes"
    count = getattr(sampler, name, None)
    return count if type(count) is int and not getattr(sampler, "split_batches", False) else 1


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _add_to_checksum(index: Any, checksum: int) -> int:
    """Leaves out what is neither an integer nor a flat list of them."""
    numbers = index.tolist() if hasattr(index, "tolist") else index
    try:
        packed = array("q", numbers if isinstance(numbers, list | tuple) else [numbers])
    except (TypeError, OverflowError):
        return checksum
    return zlib.crc32(packed, checksum)


class Sampling:
    """A loader's samplers, and the generators that they may draw from."""

    def __init__(self, loader: Any) -> None:
        self.index_sampler = loader._index_sampler
        self.generator = loader.generator
        self.own_generators = {"loader": loader.generator} if loader.generator else {}
        chain = [self.index_sampler]
        while (inner := _wrapped(chain[-1])) is not None and len(chain) < 8:
            chain.append(inner)
        for depth, sampler in enumerate(chain):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if _random.is_generator(value):
                    self.own_generators[f"sampler{depth}.{name}"] = value
        self.generators = {**_random.GLOBALS, **self.own_generators}
        self._told_epochs = {
            f"sampler{depth}": it
            for depth, it in enumerate(chain)
            if hasattr(it, "set_epoch") and type(getattr(it, "epoch", None)) is int
        }
        self.world_size = max(map(_shards, chain))
        self.is_torchs = all(type(it).__module__.startswith("torch.") for it in chain)
        """If so, it draws from none of the global generators but torch's."""
        self.keeper = next(filter(has_state, chain), None)
        """The outermost sampler that has a state of its own."""
        self.is_batched = type(self.index_sampler) is BatchSampler
        # Any other sampler around the keeper may hold indices that it has not yielded yet.
        self.keeper_leads = any(it is self.keeper for it in chain[: 1 + self.is_batched])
        if self.is_batched and hasattr(self.keeper, "__next__"):
            # It may start over in the `iter()` that torch's first draw makes, out of our reach.
            self.keeper_leads = False
        self.has_plain_length = self.is_torchs or isinstance(
            chain[self.is_batched], DistributedSampler
        )
        """Another sampler's length may be slow to work out, or draw random numbers."""

    def mark(self) -> bytes | None:
        """The keeper's state, now."""
        return None if self.keeper is None else pickle.dumps(self.keeper.state_dict())

    def epochs(self) -> dict[str, int]:
        """What each sampler that has `set_epoch` was last told."""
        return {name: it.epoch for name, it in self._told_epochs.items()}

    def set_epochs(self, epochs: dict[str, int]) -> None:
        """Lightning tells the samplers of a resumed epoch only after it has called `iter()`."""
        for name, sampler in self._told_epochs.items():
            if epochs.get(name, sampler.epoch) != sampler.epoch:
                sampler.set_epoch(epochs[name])

    def load(self, state: Any) -> None:
        if self.keeper is not None:
            self.keeper.load_state_dict(state)


class Draws:
    """Iterates over the indices of one epoch.

    `may_be_spent` says that the sampler's state was loaded from between two epochs, and may stand
    at the end of the first.
    """

    SAVED = ("state", "at", "drawn", "exhausted", "over", "generators", "epochs", "checksum")

    def __init__(self, sampling: Sampling, may_be_spent: bool = False, drawn: int = 0) -> None:
        self.delivered: Callable[[], int] = lambda: 0
        self.starts: dict[str, Any] = {}
        """The state of each generator before the sampler first drew from it."""
        self._sampling = sampling
        self._may_be_spent = may_be_spent
        self._origin = self._drawn = drawn
        self._backlog: deque[Any] = deque()
        self._exhausted = self._last_was_short = False
        self._opening = sampling.mark()
        self._first_mark = self._opening if drawn else None
        self._marks = {drawn: self._opening}
        self._epochs, self._checksum = sampling.epochs(), 0
        with self._noting_generators():
            self._iterator = iter(sampling.index_sampler)

    @contextmanager
    def _noting_generators(self) -> Iterator[None]:
        before = _random.snapshot(self._sampling.generators)
        try:
            yield
        finally:
            after = _random.snapshot(self._sampling.generators)
            self.starts = {k: v for k, v in before.items() if v != after[k]} | self.starts

    @property
    def has_begun(self) -> bool:
        return self._drawn > 0

    def ends_at(self, delivered: int) -> bool:
        """Whether the epoch is known to have no more batches than these."""
        if self._exhausted:
            return delivered == self._drawn
        sampling = self._sampling
        with suppress(TypeError, NotImplementedError):
            return sampling.has_plain_length and delivered == len(sampling.index_sampler)
        return False

    def __iter__(self) -> "Draws":
        return self

    def __next__(self) -> Any:
        return self._backlog.popleft() if self._backlog else self._draw()

    def _draw(self) -> Any:
        sampling = self._sampling
        try:
            index = next(self._iterator) if self._drawn > self._origin else self._draw_first()
        except StopIteration:
            self._exhausted = True
            raise
        self._drawn += 1
        if not sampling.is_torchs:
            self._checksum = _add_to_checksum(index, self._checksum)
        if sampling.keeper is not None:
            self._marks[self._drawn] = mark = sampling.mark()
            self._first_mark = self._first_mark or mark
            size = sampling.index_sampler.batch_size if sampling.is_batched else None
            self._last_was_short = size is not None and len(index) < size
            if self._drawn % _SPARE_MARKS == 0:
                floor = self.delivered()
                self._marks = {at: it for at, it in self._marks.items() if at >= floor}
        return index

    def _draw_first(self) -> Any:
        if inspect.isgeneratorfunction(getattr(self._sampling.index_sampler, "__iter__", None)):
            # Only now does its code begin to run.
            self._epochs = self._sampling.epochs()
        with self._noting_generators():
            # A generator of the sampler's own may come into use at any later draw.
            self.starts = _random.snapshot(self._sampling.own_generators) | self.starts
            if self._may_be_spent:
                self._may_be_spent = False
                with suppress(StopIteration):
                    return next(self._iterator)
                self._iterator = iter(self._sampling.index_sampler)
            return next(self._iterator)

    def save(self, delivered: int) -> dict[str, Any]:
        """The sampler's place after `delivered` batches.

        A state that moves with every draw is taken to hold the place. Any other is saved as the
        epoch found it, and the indices are drawn again.
        """
        at = delivered if self._sampling.keeper_leads and self._state_moves() else 0
        state = self._marks[at] if at else self._opening
        return {
            "state": state and pickle.loads(state),
            "at": at,
            "drawn": self._drawn,
            "exhausted": self._exhausted,
            # The sampler has run out, and may have reset itself.
            "over": self._last_was_short and at == self._drawn,
            "generators": self.starts,
            "epochs": self._epochs,
            # One rank's state may be loaded on all, which draw other indices.
            "checksum": [_rank(), self._sampling.world_size, self._checksum],
        }

    def _state_moves(self) -> bool:
        first, last = self._first_mark, self._marks.get(self._drawn)
        if self._origin > 0 or first is None or last is None:
            return self._origin > 0 or first != last
        return first != last and not is_same(pickle.loads(first), pickle.loads(last))

    @classmethod
    def resume(cls, sampling: Sampling, saved: dict[str, Any], delivered: int) -> "Draws":
        """Draws again what had been drawn, and leaves every generator as it finds it."""
        at = saved["at"]
        with _random.preserved(sampling.generators):
            _random.restore(sampling.generators, saved["generators"])
            sampling.set_epochs(saved["epochs"])
            sampling.load(copy.deepcopy(saved["state"]))
            draws = cls(sampling, sampling.keeper is not None and at == 0, at)
            if at:
                undo_restart(sampling.keeper, draws._iterator, saved["state"])
            if saved["over"]:
                draws._iterator, draws._last_was_short = iter(()), True
            draws.delivered = lambda: delivered
            backlog: deque[Any] = deque()
            with suppress(StopIteration):
                for number in range(at, saved["drawn"] + saved["exhausted"]):
                    index = draws._draw()
                    if number >= delivered:
                        backlog.append(index)
        if draws._drawn < delivered:
            raise ValueError(
                f"the state has {delivered} batches delivered, "
                f"but the sampler now ends after {draws._drawn}"
            )
        if delivered and not (at or sampling.is_torchs):
            draws._warn_unless_repeated(*saved["checksum"])
        draws._backlog, draws.starts = backlog, draws.starts | saved["generators"]
        return draws

    def _warn_unless_repeated(self, rank: int, world_size: int, checksum: int) -> None:
        is_same_shard = (rank, world_size) == (_rank(), self._sampling.world_size)
        if is_same_shard and checksum != self._checksum:
            warnings.warn(
                "the sampler did not repeat the indices that it drew before the state was saved, "
                "so this epoch may repeat some samples and miss others; give it a generator of "
                "its own as an attribute, or a state_dict that holds its place",
                stacklevel=2,
            )
