"""Reading a dataset, in a worker or in the consumer: torch's fetchers, with seeds and state."""

import json
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, Subset, _DatasetKind, default_collate, graph_settings

from .._interrupts import came_from_callee, ignoring, is_interrupt
from .._native import batch_seed
from . import _random
from ._cached import Cached, borrow_samples
from ._messages import Setup, describe_batch
from ._rows import may_have_tables
from ._user_state import checksum_of_sample, has_state, load_state, undo_restart

STREAM_ENDED: Any = object()


@dataclass
class Recipe:
    """How to make batches. The fields that a user gives have the names of the loader's."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    is_stream: bool
    auto_collation: bool
    drop_last: bool
    is_stateful: bool
    """Whether the loader is."""

    @classmethod
    def of(cls, loader: Any, is_stateful: bool) -> "Recipe":
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            loader._dataset_kind == _DatasetKind.Iterable,
            loader._auto_collation,
            loader.drop_last,
            is_stateful,
        )

    @property
    def may_gather(self) -> bool:
        """Whether `tables_of` is worth asking."""
        is_collated = self.auto_collation and self.collate_fn is default_collate
        return is_collated and may_have_tables(self.dataset) and not has_state(self.dataset)

    def stray_stop(self, number: int, index: Any) -> RuntimeError:
        """What to raise for a `StopIteration`, which would end the user's loop in silence."""
        culprit = "collate_fn" if self.is_stream else "the dataset or collate_fn"
        doing = describe_batch(number, index, self.is_stream)
        return RuntimeError(f"{culprit} raised StopIteration while making {doing}")


class Reader(NamedTuple):
    """Who reads, and how far its predecessor got."""

    number: int = 0
    readers: int = 1
    batches: int = 0
    state: bytes | None = None
    fresh_seed: int | None = None
    """For a worker whose own seed would repeat the draws of its predecessor."""
    is_consumer: bool = False


def open_fetcher(recipe: Recipe, setup: Setup, reader: Reader) -> "MapFetcher | StreamFetcher":
    return (StreamFetcher if recipe.is_stream else MapFetcher)(recipe, setup, reader)


def _unchanged(samples: Any) -> Any:
    return samples


class MapFetcher:
    """One epoch of one reader of a map-style dataset."""

    def __init__(self, recipe: Recipe, setup: Setup, reader: Reader) -> None:
        self._dataset, self._setup = recipe.dataset, setup
        self._has_state = has_state(recipe.dataset)
        is_collated = recipe.auto_collation and recipe.collate_fn is default_collate
        self._may_borrow = (
            is_collated and not reader.is_consumer and type(recipe.dataset) in (Cached, Subset)
        )
        saved = pickle.loads(reader.state) if reader.state else {}
        if "dataset" in saved:
            recipe.dataset.load_state_dict(saved["dataset"])
        self._torchs = _DatasetKind.create_fetcher(
            _DatasetKind.Map, recipe.dataset, recipe.auto_collation, _unchanged, recipe.drop_last
        )

    def samples(self, number: int, index: Any) -> Any:
        """What `collate_fn` gets for the epoch's batch `number`."""
        if self._setup.batch_seed is not None:
            _random.seed_globals(batch_seed(self._setup.batch_seed, self._setup.epoch, number))
        if self._may_borrow and (samples := borrow_samples(self._dataset, index)):
            return samples
        return self._torchs.fetch(index)

    def release(self) -> None:
        """The batch is made, and will not be asked for again."""

    def state(self) -> bytes | None:
        if not self._has_state:
            return None
        return pickle.dumps({"dataset": self._dataset.state_dict(), "ended": False})


class StreamFetcher:
    """One epoch of one reader of an iterable dataset.

    A stream without a state is resumed by reading it again. Its stand-in for a state is a checksum
    of what it gave, which shows whether it has repeated itself.
    """

    def __init__(self, recipe: Recipe, setup: Setup, reader: Reader) -> None:
        self._recipe, self._setup, self._reader = recipe, setup, reader
        self.killed_by: str | None = None
        """The interrupt that landed inside the stream, which may have lost a sample to it."""
        self._number: int | None = None
        self._items: list[Any] = []
        self._batches = self._checksum = 0
        self._has_ended = self._may_be_spent = False
        if isinstance(recipe.dataset, IterDataPipe) and setup.shared_seed is not None:
            shared = torch.Generator().manual_seed(setup.shared_seed)
            graph_settings.apply_random_seed(recipe.dataset, shared)
        saved = pickle.loads(reader.state) if reader.state else {}
        if reader.batches and not saved.keys() & {"dataset", "iterator"}:
            self._replay(saved.get("replay"))
        else:
            self._restore(saved)

    def _open(self) -> None:
        setup, dataset = self._setup, self._recipe.dataset
        if setup.batch_seed is not None:
            _random.seed_globals(
                batch_seed(setup.batch_seed, setup.epoch, 2**63 + self._reader.number)
            )
        self._is_checked = self._recipe.is_stateful and not has_state(dataset)
        is_random = self._is_checked and setup.batch_seed is None
        # As text, which costs next to nothing to pickle with every batch.
        self._generators = json.dumps(_random.snapshot(_random.GLOBALS)) if is_random else "{}"
        self._iterator = iter(dataset)
        self._is_checked = self._is_checked and not has_state(self._iterator)

    def _restore(self, saved: dict[str, Any]) -> None:
        """Whatever the stream restores of the global generators must outlast our seeding."""
        dataset, reader = self._recipe.dataset, self._reader
        untouched = dict(_random.GLOBALS) if saved and reader.fresh_seed is not None else {}
        first = fresh = _random.snapshot(untouched)
        if reader.fresh_seed is not None and untouched:
            _random.seed_globals(reader.fresh_seed)
            fresh = _random.snapshot(untouched)
        if "dataset" in saved:
            load_state(dataset, saved["dataset"])
        # `iter()` may deal out shards by the worker's first seed, so it sees that again.
        untouched = _random.unchanged_since(fresh, untouched)
        _random.restore(untouched, first)
        self._open()
        _random.restore(_random.unchanged_since(first, untouched), fresh)
        # A state from between two epochs may stand at the end of the first.
        self._may_be_spent = "dataset" in saved and not reader.batches
        if reader.batches and reader.state:
            # Unpickled anew, since the dataset may have changed what it was given.
            saved = pickle.loads(reader.state)
            if "dataset" in saved:
                undo_restart(dataset, self._iterator, saved["dataset"])
            if "iterator" in saved:
                self._iterator.load_state_dict(saved["iterator"])
            self._has_ended, self._batches = saved["ended"], reader.batches

    def _replay(self, saved: dict[str, Any] | None) -> None:
        is_ours = saved is not None and saved["rank"] == self._setup.rank
        with _random.preserved(_random.GLOBALS) if self._reader.is_consumer else nullcontext():
            if saved and is_ours:
                _random.restore(_random.GLOBALS, json.loads(saved["generators"]))
            self._open()
            for number in range(-self._reader.batches, 0):
                # A batch's error was raised to the consumer the first time.
                with ignoring(Exception):
                    self.samples(number, None)
        self.release()
        if saved and is_ours and saved["checksum"] != self._checksum:
            raise ValueError(
                f"the iterable dataset did not repeat the {self._reader.batches} batches that it "
                "gave before, so samples would be lost or repeated. Give it state_dict and "
                'load_state_dict, or seed it, as seeding="batch" does'
            )

    def samples(self, number: int, index: Any) -> Any:
        """What `collate_fn` gets, or `STREAM_ENDED`. Asking again for a number reads no further."""
        setup, reader = self._setup, self._reader
        if number != self._number:
            self._items, self._checksum_before = [], self._checksum
            self._number, self._batches = number, self._batches + 1
        if setup.batch_seed is not None:
            place = (self._batches - 1) * reader.readers + reader.number
            _random.seed_globals(batch_seed(setup.batch_seed, setup.epoch, place))
        items, size = self._items, setup.stream_batch_size or 1
        try:
            if not self._has_ended:
                # One native call reads and stores, so no signal handler runs between the two.
                items.extend(map(next, repeat(self._iterator, size - len(items))))
        except BaseException as error:
            if is_interrupt(error) and came_from_callee(error):
                self.killed_by = type(error).__name__
            raise
        self._has_ended = self._has_ended or len(items) < size
        if self._may_be_spent and not items:
            self._open()
            self._may_be_spent = self._has_ended = False
            return self.samples(number, index)
        self._may_be_spent = False
        if not items or (self._recipe.drop_last and len(items) < size):
            return STREAM_ENDED
        if self._is_checked:
            self._checksum = checksum_of_sample(items[0], self._checksum_before)
        # A copy, since `collate_fn` may change its list and then be interrupted.
        return items.copy() if setup.stream_batch_size else items[0]

    def release(self) -> None:
        """The batch is made, and will not be asked for again."""
        self._items = []

    def state(self) -> bytes | None:
        """The state of the dataset and of its iterator, if either has one."""
        dataset, iterator = self._recipe.dataset, self._iterator
        state = {}
        if has_state(dataset):
            state["dataset"] = dataset.state_dict()
        if iterator is not dataset and has_state(iterator):
            state["iterator"] = iterator.state_dict()
        if self._is_checked:
            rank, generators = self._setup.rank, self._generators
            state["replay"] = {"rank": rank, "generators": generators, "checksum": self._checksum}
        return pickle.dumps({**state, "ended": self._has_ended}) if state else None
