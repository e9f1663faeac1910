"""Noticing that a dataset would give another sample next time, which a cache would hide."""

import ctypes
import inspect
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from .._digest import digest
from . import _random

# A search through a dataset's attributes visits this many objects, and this many in each container.
_MOST_OBJECTS, _MOST_ITEMS = 4096, 64

# The twister's 624 words, and its position in them.
_MT19937_BYTES = 625 * 4

_ReadStates = Callable[[Mapping[str, Any]], dict[str, Any]]

_ADVICE = (
    "Cached would keep the first result for ever. Move the random or changing part out of the "
    "dataset and into `transform`, as in Cached(dataset, transform=augment), which runs after the "
    "cache"
)


def _reachable(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The objects in and under a dataset's attributes, nearest first, each with its path."""
    waiting, seen = deque([("dataset", dataset)]), {id(dataset)}
    while waiting:
        path, obj = waiting.popleft()
        yield path, obj
        parts: list[tuple[str, Any]] = []
        if isinstance(obj, dict):
            parts = [(f"{path}[{key!r}]", it) for key, it in islice(dict.items(obj), _MOST_ITEMS)]
        elif type(obj) in (list, tuple):
            parts = [(f"{path}[{at}]", it) for at, it in enumerate(obj[:_MOST_ITEMS])]
        elif type(obj).__dictoffset__ and not (inspect.ismodule(obj) or inspect.isclass(obj)):
            parts = [(f"{path}.{key}", it) for key, it in getattr(obj, "__dict__", {}).items()]
        for part in parts:
            if id(part[1]) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(part[1]))
                waiting.append(part)


def refuse_epochs(dataset: Any) -> None:
    """A dataset that is told the epoch repeats itself within one, so no other check sees it."""
    for path, obj in _reachable(dataset):
        is_dataset = obj is dataset or isinstance(obj, torch.utils.data.Dataset)
        if is_dataset and hasattr(type(obj), "set_epoch"):
            raise ValueError(f"{path}.set_epoch suggests that samples change. {_ADVICE}")


def _quick_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Reads NumPy's global generator in place, which is many times cheaper than asking for it.

    That leaves out the spare normal number that it may hold, so one draw can go unseen.
    """
    numpy = _random.GLOBALS.get("numpy")
    bits = numpy.get_bit_generator() if numpy and hasattr(numpy, "get_bit_generator") else None
    if not (numpy and bits and type(bits) is numpy.MT19937):
        return _random.raw_states(generators)
    state = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    states = _random.raw_states({name: it for name, it in generators.items() if it is not numpy})
    return states | {name: state for name, it in generators.items() if it is numpy}


def _is_same_state(before: Any, after: Any) -> bool:
    if isinstance(before, torch.Tensor):
        return torch.equal(before, after)
    # NumPy's states hold arrays.
    is_plain = isinstance(before, (tuple, bytes))
    return bool(before == after if is_plain else pickle.dumps(before) == pickle.dumps(after))


class SampleMaker:
    """Makes a dataset's samples in one process, and raises `ValueError` if they are random."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._own = {path: it for path, it in _reachable(dataset) if _random.is_generator(it)}
        self._all = {f"{name}'s global generator": it for name, it in _random.GLOBALS.items()}
        self._all.update(self._own)
        self._reseeded: set[str] = set()

    def _make_watched(self, index: int, read_states: _ReadStates) -> tuple[Any, set[str]]:
        """The sample, and the generators whose states changed meanwhile."""
        # Beside any other thread, the main one may be drawing from the global generators.
        is_main = threading.current_thread() is threading.main_thread()
        generators = self._all if is_main else self._own
        before = read_states(generators)
        sample = self._dataset[index]
        after = read_states(generators)
        return sample, {name for name in before if not _is_same_state(before[name], after[name])}

    def make(self, index: int, repeat: bool) -> Any:
        """With `repeat`, or if a generator moves, the sample is made twice and compared."""
        if not repeat:
            sample, moved = self._make_watched(index, _quick_states)
            if moved <= self._reseeded:
                return sample
        sample, moved = self._make_watched(index, _random.raw_states)
        # Taken now, since the dataset may fill the same buffer again.
        first = digest_of_sample(index, sample)
        sample, moved_again = self._make_watched(index, _random.raw_states)
        # A generator that the dataset seeds for each sample has ended where it did the first time.
        if drawn := moved & moved_again:
            raise ValueError(f"making sample {index} draws from {min(drawn)}. {_ADVICE}")
        if digest_of_sample(index, sample) != first:
            raise ValueError(f"sample {index} differs each time that it is made. {_ADVICE}")
        self._reseeded |= moved
        return sample


def digest_of_sample(index: int, sample: Any) -> int:
    try:
        return digest(sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"sample {index} must be picklable to be cached: {error}") from error
