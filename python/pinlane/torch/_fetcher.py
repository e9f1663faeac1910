"""Reading a dataset, in a worker or in the consumer: torch's fetchers, with seeds and state."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterDataPipe, _DatasetKind, graph_settings

from .._native import batch_seed
from ._keepers import has_state, undo_restart
from ._messages import Setup
from ._random import seed_globals


@dataclass
class Recipe:
    """How to make batches. The fields that a user gives have the names of the loader's."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    is_stream: bool
    auto_collation: bool
    drop_last: bool
    stream_index: list[None] | None
    """What a stream's sampler yields every time."""

    @classmethod
    def of(cls, loader: Any) -> "Recipe":
        size = getattr(loader._index_sampler, "batch_size", 1)
        is_stream = loader._dataset_kind == _DatasetKind.Iterable
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            is_stream,
            loader._auto_collation,
            loader.drop_last,
            [None] * size if is_stream and loader._auto_collation else None,
        )


def _unchanged(samples: Any) -> Any:
    return samples


class Fetcher:
    """One epoch of one reader. `batches` and `state` say how far its predecessor got."""

    def __init__(
        self,
        recipe: Recipe,
        setup: Setup,
        reader: tuple[int, int] = (0, 1),
        batches: int = 0,
        state: bytes | None = None,
    ) -> None:
        """`reader` is this one's number, and how many there are."""
        self._recipe, self._setup, self._reader = recipe, setup, reader
        self._batches = 0
        if isinstance(recipe.dataset, IterDataPipe) and setup.shared_seed is not None:
            shared = torch.Generator().manual_seed(setup.shared_seed)
            graph_settings.apply_random_seed(recipe.dataset, shared)
        saved = pickle.loads(state) if state else {}
        if "dataset" in saved:
            recipe.dataset.load_state_dict(saved["dataset"])
        self._open()
        # A state from between two epochs may stand at the end of the first.
        self._may_be_spent = recipe.is_stream and "dataset" in saved and not batches
        if recipe.is_stream and batches:
            # Unpickled anew, since the dataset may have changed what it was given.
            self._skip(batches, pickle.loads(state) if state else {})

    def _open(self) -> None:
        recipe, setup = self._recipe, self._setup
        if recipe.is_stream and setup.batch_seed is not None:
            seed_globals(batch_seed(setup.batch_seed, setup.epoch, 2**63 + self._reader[0]))
        kind = _DatasetKind.Iterable if recipe.is_stream else _DatasetKind.Map
        self._torchs = _DatasetKind.create_fetcher(
            kind, recipe.dataset, recipe.auto_collation, _unchanged, recipe.drop_last
        )

    def _skip(self, batches: int, saved: dict[str, Any]) -> None:
        if saved:
            if "dataset" in saved:
                undo_restart(self._recipe.dataset, self._torchs.dataset_iter, saved["dataset"])
            if "iterator" in saved:
                self._torchs.dataset_iter.load_state_dict(saved["iterator"])
            self._torchs.ended = saved["ended"]
            self._batches = batches
            return
        for _ in range(batches):
            # What raises here was raised to the consumer the first time.
            with suppress(Exception):
                self.samples(0, self._recipe.stream_index)

    def samples(self, number: int, index: Any) -> Any:
        """What `collate_fn` gets for the epoch's batch `number`. A stream ends in StopIteration."""
        if self._setup.batch_seed is not None:
            if self._recipe.is_stream:
                number = self._batches * self._reader[1] + self._reader[0]
                self._batches += 1
            seed_globals(batch_seed(self._setup.batch_seed, self._setup.epoch, number))
        if self._may_be_spent:
            self._may_be_spent = False
            with suppress(StopIteration):
                return self._torchs.fetch(index)
            self._batches = 0
            self._open()
            return self.samples(number, index)
        return self._torchs.fetch(index)

    def state(self) -> bytes | None:
        """The state of the dataset and of its iterator, if either has one."""
        dataset, iterator = self._recipe.dataset, getattr(self._torchs, "dataset_iter", None)
        state = {}
        if has_state(dataset):
            state["dataset"] = dataset.state_dict()
        if iterator is not None and iterator is not dataset and has_state(iterator):
            state["iterator"] = iterator.state_dict()
        if not state:
            return None
        return pickle.dumps({**state, "ended": getattr(self._torchs, "ended", False)})
