"""A dataset whose samples are made once, for all workers, epochs and ranks."""

import copy
import functools
import operator
import secrets
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from .. import _native
from .._channel import checked_count
from .._digest import digest
from .._interrupts import ignoring
from .._packing import Packer, Unpacker
from .._shared_list import store_name
from .._values import Adapted
from ._collate import may_collate_natively
from ._inspection import describe
from ._repeatable import SampleMaker, digest_of_sample, recheck, refuse_epochs

_UNPACKER = Unpacker(allow_pickle=True)
_WHOLE_SAMPLE = (
    "Cached gives `transform` the whole sample, which is a {} here. If yours takes only the image, "
    "call it from a function that takes the sample apart and puts it together again."
)


def _add_note(error: Exception, note: str) -> None:
    """Python 3.10 prints no notes, so there it is the error's cause."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif error.__cause__ is None:
        error.__cause__ = TypeError(note)


class _SamplePacker(Packer):
    """Keeps more tensors out of pickles than an exact packer does, since a hit is then cheaper.

    With `densify`, views arrive in C order and apart from each other, as collation leaves them.
    """

    def __init__(self, densify: bool) -> None:
        super().__init__(exact=True, repeatable=True)
        self._densify, self._portable = densify, Packer()

    def adapt(self, obj: Any) -> Adapted:
        if type(obj) is torch.Tensor and obj.is_cpu and not (obj.requires_grad or obj.__dict__):
            plain = self._portable.adapt(obj)
            if isinstance(plain, tuple) and self._densify:
                return plain
            if isinstance(plain, tuple) and obj.is_contiguous():
                return plain[0], plain[1], obj.untyped_storage()._cdata
        return super().adapt(obj)


_KEEPING_STRIDES, _DENSIFYING = _SamplePacker(densify=False), _SamplePacker(densify=True)


class Cached(Dataset[Any]):
    """Keeps each sample of `dataset` in shared memory, the first time that any process makes it.

    `transform` gets a private copy of the whole sample after the cache. Random augmentation belongs
    there: a `dataset` that is random, or that changes, raises `ValueError`.

    Processes that give the same `name` share one copy. Past `memory_limit` bytes, further samples
    are made as usual. By default all caches together take at most half of the free memory.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        name: str | None = None,
        memory_limit: int | None = None,
    ) -> None:
        kind = type(dataset)
        if isinstance(dataset, IterableDataset) or not (
            hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
        ):
            raise TypeError(f"Cached needs a map-style dataset with a length, not {kind.__name__}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable or None, not {transform!r}")
        refuse_epochs(dataset)
        self.transform = transform
        self._dataset, self._len, self._name = dataset, len(dataset), name
        self._limit = checked_count("memory_limit", memory_limit)
        identity = "" if name is None else describe(dataset)
        self._opening = store_name(name), identity, self._limit, secrets.randbits(64)
        self._open()

    def _open(self) -> None:
        self._store = _native.Store(*self._opening)
        self._maker: SampleMaker | None = None
        self._is_confirmed = self._name is None

    @property
    def dataset(self) -> Any:
        """The dataset that makes the samples."""
        return self._dataset

    def stats(self) -> dict[str, int]:
        """`hits`, `misses`, `entries` and `bytes`, counted over all processes."""
        return self._store.stats()

    def __len__(self) -> int:
        return self._len

    def __getitem__(self, index: int) -> Any:
        sample = self._sample(index, borrow=False)
        if self.transform is None:
            return sample
        try:
            return self.transform(sample)
        except Exception as error:
            if isinstance(sample, tuple | list | dict):
                _add_note(error, _WHOLE_SAMPLE.format(type(sample).__name__))
            raise

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(vars(self).get("_dataset"), name):
                raise AttributeError(
                    f"Cached has no attribute {name!r}, but the dataset that it wraps has: use "
                    f".dataset.{name}"
                )
            return super().__getattribute__(name)

    def _sample(self, index: int, borrow: bool) -> Any:
        index = operator.index(index)
        if not -self._len <= index < self._len:
            raise IndexError(f"index {index} is out of range for {self._len} samples")
        index %= self._len
        if not self._is_confirmed:
            self._confirm()
        store = self._store
        if hit := store.get(index, _UNPACKER, borrow):
            if hit[1]:
                self._recheck(index, hit[0])
            return hit[0]
        if store.has_room():
            sample = self._make(index, store.wants_repeat())
            private = self._copy(index, sample, keep=True)
            # Collation only reads, and the copy's memory can then serve the next miss.
            return sample if borrow else private
        sample = self._dataset[index]
        # A transform may write to its sample, which may be a view of the dataset's own memory.
        return sample if self.transform is None else self._copy(index, sample)

    def _copy(self, index: int, sample: Any, keep: bool = False) -> Any:
        """A private copy, such as a hit gives."""
        packer = _DENSIFYING if self.transform is None else _KEEPING_STRIDES
        return self._store.copy(index, sample, packer, _UNPACKER, keep)

    def _recheck(self, index: int, kept: Any) -> None:
        started = time.perf_counter_ns()
        recheck(self._dataset, index, kept, functools.partial(self._copy, index))
        self._store.pass_recheck(self._len, time.perf_counter_ns() - started)

    def _make(self, index: int, repeat: bool) -> Any:
        # Not before the first miss, since a `worker_init_fn` may give the dataset its generators.
        self._maker = self._maker or SampleMaker(self._dataset)
        return self._maker.make(index, repeat)

    def _confirm(self) -> None:
        """Compares a few samples with those of the name's first user.

        The constructor cannot: a dataset may open its files at its first read, in each worker.
        """
        if (probes := self._store.probes(self._len)) is not None:
            digests = {index: self._probe(index) for index in probes}
            try:
                self._store.confirm(digest(digests))
            except FileExistsError:
                # A random dataset differs from any other, and that is the better thing to report.
                for index in (it for it in probes if digests[it] is not None):
                    self._make(index, repeat=True)
                raise
        self._is_confirmed = True

    def _probe(self, index: int) -> int | None:
        # A sample that cannot be made spoils only the batches that it is in.
        with ignoring(Exception):
            return digest_of_sample(index, self._dataset[index])
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {key: it for key, it in vars(self).items() if key not in ("_store", "_maker")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cached":
        """The copy's dataset may be changed, so it shares no samples unchecked."""
        state = copy.deepcopy(self.__getstate__(), memo)
        state["_opening"] = store_name(self._name), *self._opening[1:3], secrets.randbits(64)
        clone = type(self).__new__(type(self))
        clone.__setstate__(state)
        return clone


def borrow_samples(dataset: Any, indices: Iterable[int]) -> list[Any] | None:
    """Samples that lie in the cache itself, or `None` if this dataset cannot give such.

    They are only for a worker's default collation to copy: a write to one ends the process.
    """
    if type(dataset) is Subset:
        return borrow_samples(dataset.dataset, map(dataset.indices.__getitem__, indices))
    if type(dataset) is not Cached or dataset.transform is not None or not may_collate_natively():
        return None
    return [dataset._sample(index, borrow=True) for index in indices]
