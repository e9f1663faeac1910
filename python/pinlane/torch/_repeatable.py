"""Noticing that a dataset would give another sample next time, which a cache would hide."""

import ctypes
import pickle
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._digest import digest
from .._interrupts import is_interrupt
from . import _random
from ._inspection import datasets_in, module_generators, own_generators

# The twister's 624 words, and its position in them.
_MT19937_BYTES = 625 * 4

_ReadStates = Callable[[Mapping[str, Any]], dict[str, Any]]

_ADVICE = (
    "Cached would keep the first result for ever. Move the random or changing part out of the "
    "dataset and into `transform`, as in Cached(dataset, transform=augment), which runs after the "
    "cache"
)


def refuse_epochs(dataset: Any) -> None:
    """A dataset that is told the epoch repeats itself within one, so no other check sees it."""
    for path, obj in datasets_in(dataset).items():
        if hasattr(type(obj), "set_epoch"):
            raise ValueError(f"{path}.set_epoch suggests that samples change. {_ADVICE}")


def _state_bytes(generator: Any) -> tuple[int, int] | None:
    """The address and length of the state of NumPy's or `random`'s global generator."""
    if generator is random:
        # Its twister follows the object's header.
        twister, header = getattr(random.random, "__self__", None), object.__basicsize__
        if type(twister) is random.Random:
            return id(twister) + header, random.Random.__mro__[1].__basicsize__ - header
    elif hasattr(generator, "get_bit_generator"):
        bits = generator.get_bit_generator()
        if type(bits) is generator.MT19937:
            return bits.ctypes.state_address, _MT19937_BYTES
    return None


def _quick_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the global twisters in place, which is many times cheaper than asking for them.

    That leaves out the spare normal number that each may hold, so one draw can go unseen.
    """
    places = {name: at for name, it in generators.items() if (at := _state_bytes(it))}
    states = _random.raw_states({name: it for name, it in generators.items() if name not in places})
    return states | {name: ctypes.string_at(*at) for name, at in places.items()}


def _is_same_state(before: Any, after: Any) -> bool:
    if isinstance(before, torch.Tensor):
        return torch.equal(before, after)
    # NumPy's states hold arrays.
    is_plain = isinstance(before, (tuple, bytes))
    return bool(before == after if is_plain else pickle.dumps(before) == pickle.dumps(after))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SampleMaker:
    """Makes a dataset's samples in one process, and raises `ValueError` if they are random."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._own = own_generators(dataset)
        self._all = {f"{name}'s global generator": it for name, it in _random.GLOBALS.items()}
        self._all |= module_generators(dataset) | self._own
        self._reseeded: set[str] = set()
        self._unchecked_batches = getattr(dataset, "__getitems__", None)

    def _make_watched(self, index: int, read_states: _ReadStates) -> tuple[Any, set[str]]:
        """The sample, and the generators whose states changed meanwhile."""
        # Beside any other thread, the main one may be drawing from the global generators.
        generators = self._all if _is_main_thread() else self._own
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
        self._check_batches(index, first)
        return sample

    def _check_batches(self, index: int, its_digest: int) -> None:
        """A loader would have called `__getitems__`, which may do more than `__getitem__`."""
        if self._unchecked_batches is None:
            return
        batch = self._unchecked_batches([index])
        if type(batch) is list and [digest_of_sample(index, it) for it in batch] != [its_digest]:
            raise ValueError(
                f"__getitems__ gives another sample {index} than __getitem__, and Cached calls "
                "only __getitem__. Move what differs into `transform`, or into collate_fn"
            )
        self._unchecked_batches = None


def recheck(dataset: Any, index: int, kept: Any, as_kept: Callable[[Any], Any]) -> None:
    """Raises `ValueError` if the dataset no longer gives the sample that was kept."""
    # The clock decides which hits are rechecked, so a dataset that seeds must leave no trace.
    with _random.preserved(_random.GLOBALS if _is_main_thread() else {}):
        try:
            sample = dataset[index]
        except Exception as error:
            if is_interrupt(error):
                raise
            # Its file may be gone, which is no reason to give up the kept sample.
            return
    if digest_of_sample(index, as_kept(sample)) != digest_of_sample(index, kept):
        raise ValueError(
            f"sample {index} is not the one that was cached. If the dataset has been changed, make "
            "a new Cached; if another has its name, give each its own. If it is random, or follows "
            f"the epoch or a worker's seed: {_ADVICE}"
        )


def digest_of_sample(index: int, sample: Any) -> int:
    try:
        return digest(sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"sample {index} must be picklable to be cached: {error}") from error
