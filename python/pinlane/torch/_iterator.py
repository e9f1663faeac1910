"""What the iterators with and without workers have in common."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch._C._autograd import _profiler_enabled
from torch.utils.data import IterDataPipe, dataloader

from ._epochs import Epoch
from ._fetcher import Recipe
from ._session import Session


class EpochIterator(dataloader._BaseDataLoaderIter):
    """Has the attributes of torch's iterators, but does not run their constructors."""

    _epoch: Epoch
    _base_seed: int

    def __init__(self, loader: Any, session: Session) -> None:
        self._session, self._pool = session, session.pool
        self._placement = session.placement(loader)
        self._recipe = Recipe.of(loader)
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

    def _open_epoch(self, loader: Any, is_new_iterator: bool) -> Epoch:
        if self._session.checkpoints:
            self._session.checkpoints.observe(loader)
        self._epoch = epoch = self._session.history.open(loader, is_new_iterator, self._pg)
        self._sampler_iter, self._base_seed = epoch.indices, epoch.base_seed
        self._num_yielded = epoch.start.delivered + len(epoch.start.ahead)
        self._IterableDataset_len_called = loader._IterableDataset_len_called
        return epoch

    def __next__(self) -> Any:
        # A record costs more than a small batch, even when no profiler is listening.
        if _profiler_enabled():
            with torch.autograd.profiler.record_function(self._profile_name):
                batch = self._next_batch()
        else:
            batch = self._next_batch()
        self._num_yielded += 1
        length = self._IterableDataset_len_called
        if length is not None and self._recipe.is_stream and self._num_yielded > length:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {length} (when "
                f"accessing len(dataloader)), but {self._num_yielded} samples have been fetched. "
                "With workers, each reads the whole dataset unless it shards itself.",
                stacklevel=2,
            )
        return batch

    def _next_batch(self) -> Any:
        raise NotImplementedError
