"""`prefetch_epochs`: the next epoch's likely first orders. The native engine checks them."""

import copy
import pickle
from collections.abc import Iterator
from itertools import count, islice, takewhile
from typing import Any

import torch
from torch.utils import data

from .._interrupts import ignoring
from .._native import Engine
from . import _random
from ._epochs import History, is_stream
from ._messages import OrderWriter, Setup
from ._sampling import Sampling
from ._shared_parts import Part, is_shared_tensor, is_written_unseen, parts_of, trace_of_writes
from ._user_state import has_state

# After so many wrong guesses in a row, the workers get none until one would have been right.
_MOST_MISSES = 2
# The generators behind the global functions, which `from random import randint` holds directly.
_SEEDED = [getattr(getattr(it, "random", None), "__self__", it) for it in _random.GLOBALS.values()]


def _parts(loader: Any) -> Iterator[Part]:
    names = ("dataset", "collate_fn", "worker_init_fn")
    return parts_of((name, getattr(loader, name)) for name in names)


def obstacle_to_guessing(loader: Any) -> str | None:
    """Why this loader's batches cannot be made early and still be exact."""
    if not (loader.num_workers and loader.persistent_workers):
        return "it needs persistent_workers=True, and num_workers above 0"
    if is_stream(loader) or has_state(loader.dataset):
        kind = "is iterable" if is_stream(loader) else "has a state_dict"
        return f"the dataset {kind}, so a wrong guess would move it on"
    for path, part in _parts(loader):
        if is_written_unseen(part):
            return (
                f"{path} ({type(part).__name__}) is shared memory that may change between epochs "
                "without a trace. Keep it in a tensor with share_memory_(), or open it read-only"
            )
        # Among several workers, what such a generator gives depends on chance in any case.
        if loader.num_workers == 1 and _random.is_generator(part) and part not in _SEEDED:
            return (
                f"{path} is a random generator that a wrong guess would advance. Draw from the "
                'global generators, which seeding="batch" seeds'
            )
    return None


class Guesser:
    """Serves one generation of workers. It never refers to the loader, which holds the iterator."""

    def __init__(self, loader: Any, engine: Engine, history: History) -> None:
        """Make it once the workers have started, since spawning moves tensors to shared memory."""
        self._engine, self._history = engine, history
        self._window = loader.num_workers * loader.prefetch_factor
        self._tensors = [part for _, part in _parts(loader) if is_shared_tensor(part)]
        self._traces: list[Any] | None = None
        """Those of the tensors, from before the guess that the workers have."""
        self._sampler_epoch: int | None = None
        self._guess: list[bytes] = []
        self._misses = 0

    def begin(self, loader: Any, setup: Setup) -> None:
        """Call it just before the engine begins an epoch."""
        if self._traces not in (None, list(map(trace_of_writes, self._tensors))):
            self._engine.discard_guess()
        self._traces, self._setup, self._sampling = None, setup, Sampling(loader)
        self._first_orders: dict[int, bytes] = {}
        self._is_due = True

    def note(self, number: int, order: bytes | None) -> None:
        """Takes each order, and `None` at their end. After an interrupt it can be called again."""
        if order is not None:
            if number < self._window:
                self._first_orders[number] = order
        elif self._is_due:
            # The real epoch meets the same error, if it ever comes.
            with ignoring(Exception):
                self._guess_next_epoch()
            self._is_due = False

    def _guess_next_epoch(self) -> None:
        first: list[Any] = list(takewhile(bool, map(self._first_orders.get, count())))
        if self._guess:
            self._misses = 0 if self._guess == first else self._misses + 1
        self._guess = first
        if self._sampling.is_repeatable:
            indices = self._next_epochs(self._sampling.index_sampler)
            self._guess = list(map(OrderWriter().write, islice(indices, self._window)))
        if self._misses < _MOST_MISSES:
            if self._traces is None:
                self._traces = list(map(trace_of_writes, self._tensors))
            setup = self._setup._replace(epoch=self._setup.epoch + 1)
            self._engine.guess_epoch(pickle.dumps(setup), self._guess)

    def _next_epochs(self, sampler: Any) -> Any:
        """One of torch's samplers as the next epoch will likely find it, with its own generator."""
        if isinstance(sampler, list | tuple | range):
            return sampler
        twin = copy.copy(sampler)
        if isinstance(sampler, data.BatchSampler):
            twin.sampler = self._next_epochs(sampler.sampler)
        elif isinstance(sampler, data.DistributedSampler):
            before, self._sampler_epoch = self._sampler_epoch, sampler.epoch
            twin.epoch += 1 if before is None else sampler.epoch - before
        elif hasattr(sampler, "generator"):
            twin.generator = self._copy_of(sampler.generator or torch.default_generator)
            if isinstance(sampler, data.RandomSampler) and sampler.generator is None:
                twin.generator.manual_seed(_random.draw_seed(twin.generator))
        return twin

    def _copy_of(self, generator: torch.Generator) -> torch.Generator:
        twin = torch.Generator(generator.device).set_state(generator.get_state())
        if generator is torch.default_generator:
            _random.restore({"torch": twin}, self._history.private_globals.states())
        return twin
