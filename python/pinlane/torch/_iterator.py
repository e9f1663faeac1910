"""What the iterators with and without workers have in common.

`__next__` is native. It takes a lock, calls `_prepare`, and only then counts the batch as
delivered. An interrupt may end `_prepare` anywhere, so all that it does can be repeated.
"""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch._C._autograd import _profiler_enabled
from torch.utils.data import IterDataPipe, dataloader

from .._native import Delivery, Position, Taken
from ._epochs import Epoch
from ._fetcher import Recipe
from ._session import Session

Prepared = tuple[Taken, Any, BaseException | None]
"""The outcome of a call, its batch, and the exception that takes the batch's place."""


class EpochIterator(Delivery, dataloader._BaseDataLoaderIter):
    """Has the attributes of torch's iterators, but does not run their constructors."""

    _epoch: Epoch
    _base_seed: int

    def __init__(self, loader: Any, session: Session) -> None:
        self._session, self._pool = session, session.pool
        self._placement = session.placement(loader)
        self._recipe = Recipe.of(loader, session.options.stateful)
        self._dataset, self._dataset_kind = loader.dataset, loader._dataset_kind
        self._collate_fn, self._auto_collation = loader.collate_fn, loader._auto_collation
        self._index_sampler, self._drop_last = loader._index_sampler, loader.drop_last
        self._num_workers, self._timeout = loader.num_workers, loader.timeout
        self._persistent_workers, self._pin_memory = loader.persistent_workers, loader.pin_memory
        settings: Any = dataloader._get_distributed_settings
        self._world_size, self._rank = settings()
        self._pg: Any = None
        if (
            isinstance(self._dataset, IterDataPipe)
            and dist.is_available()
            and dist.is_initialized()
        ):
            self._pg = dist.new_group(backend="gloo")
        self._profile_name = f"enumerate(DataLoader)#{type(self).__name__}.__next__"

    def _open_epoch(
        self, loader: Any, is_new_iterator: bool, carried: Position | None = None
    ) -> Epoch:
        session = self._session
        if session.checkpoints:
            session.checkpoints.observe(loader)
        counters = self._pool.counters
        epoch = session.history.open(loader, counters, self._pg, is_new_iterator, carried)
        self._epoch, self._progress, self._base_seed = epoch, epoch.progress, epoch.base_seed
        self._IterableDataset_len_called = length = loader._IterableDataset_len_called
        is_limited = length is not None and self._recipe.is_stream
        self._turns_promised = length - epoch.count() if is_limited else None
        if session.checkpoints:
            self.state_dict = functools.partial(session.checkpoints.state_of, epoch)
        return epoch

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self._epoch.count()

    def _prepare(self) -> Prepared:
        # No variable here may hold the result: its exception's traceback would keep the workers.
        if _profiler_enabled():
            # A record costs more than a small batch, even when no profiler is listening.
            with torch.autograd.profiler.record_function(self._profile_name):
                return self._checked(self._take())
        return self._take() if self._turns_promised is None else self._checked(self._take())

    def _checked(self, prepared: Prepared) -> Prepared:
        turns = self._turns_promised
        if turns is not None and prepared[0].turn >= turns and prepared[0].is_batch:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be "
                f"{self._IterableDataset_len_called} (when accessing len(dataloader)), but "
                f"{self._num_yielded + 1} samples have been fetched. With workers, each reads the "
                "whole dataset unless it shards itself.",
                stacklevel=3,
            )
        return prepared

    def _take(self) -> Prepared:
        raise NotImplementedError
