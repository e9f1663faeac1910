"""A loader's samplers, and the generators that they may draw from."""

from collections.abc import Iterator
from itertools import chain, islice, repeat, takewhile
from types import GeneratorType
from typing import Any

import torch.distributed as dist
from torch.utils import data

from . import _random
from ._user_state import has_state

# Their indices follow from their generators and epochs, and iterating over them changes no more.
_REPEATABLE = (
    *(data.BatchSampler, data.DistributedSampler, data.RandomSampler, data.SequentialSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, tuple, range),
)


def _wrapped(sampler: Any) -> Any:
    """The sampler that this one draws from. Accelerate's shards call it `batch_sampler`."""
    inner = getattr(sampler, "batch_sampler", None)
    return getattr(sampler, "sampler", None) if inner is None else inner


def _shards(sampler: Any) -> int:
    """How many ranks take turns at its batches: torch's name for that, or Accelerate's."""
    name = "num_replicas" if isinstance(sampler, data.DistributedSampler) else "num_processes"
    count = getattr(sampler, name, None)
    return count if type(count) is int and not getattr(sampler, "split_batches", False) else 1


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class Sampling:
    def __init__(self, loader: Any) -> None:
        self.index_sampler = loader._index_sampler
        layers = [self.index_sampler]
        while (inner := _wrapped(layers[-1])) is not None and len(layers) < 8:
            layers.append(inner)
        self.named_generators = {"loader": loader.generator} if loader.generator else {}
        for depth, sampler in enumerate(layers):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if _random.is_generator(value):
                    self.named_generators[f"sampler{depth}.{name}"] = value
        self.own_generators = {
            name: it for name, it in self.named_generators.items() if not _random.global_name(it)
        }
        self.generators = {**_random.GLOBALS, **self.own_generators}
        self.uses_torchs_global = "loader" not in self.own_generators
        self._told_epochs = {
            f"sampler{depth}": it
            for depth, it in enumerate(layers)
            if hasattr(it, "set_epoch") and type(getattr(it, "epoch", None)) is int
        }
        self.world_size = max(map(_shards, layers))
        self.is_repeatable = all(type(it) in _REPEATABLE for it in layers)
        """If so, it also draws from none of the global generators but torch's."""
        is_given_a_global = len(self.named_generators) > len(self.own_generators)
        self.may_use_globals_later = is_given_a_global or not self.is_repeatable
        """Whether any draw but the first may use a global generator."""
        self.is_batched = type(self.index_sampler) is data.BatchSampler
        self.source = layers[self.is_batched]
        """The sampler that `batched` groups the indices of, or else the only one."""
        self.kind = " of ".join(type(it).__name__ for it in layers[self.is_batched :])
        self.stateful = next(filter(has_state, layers), None)
        """The outermost sampler that has a state of its own."""
        self.has_plain_length = self.is_repeatable or isinstance(
            self.source, data.DistributedSampler
        )
        """Another sampler's length may be slow to work out, or draw random numbers."""

    def batched(self, indices: Iterator[Any]) -> Iterator[Any]:
        """What torch's `BatchSampler` yields, but with no Python code that a signal could end."""
        sampler = self.index_sampler
        if not self.is_batched:
            return indices if isinstance(indices, GeneratorType) else map(next, repeat(indices))
        if not isinstance(indices, GeneratorType):
            # `islice` and `zip` call `iter()`, at which some iterators start over.
            indices = map(next, repeat(indices))
        if sampler.drop_last:
            return chain(map(list, zip(*[indices] * sampler.batch_size, strict=False)))
        sizes = map(getattr, repeat(sampler), repeat("batch_size"))
        return takewhile(bool, map(list, map(islice, repeat(indices), sizes)))

    def epochs(self, as_made: bool = False) -> dict[str, int]:
        """What each sampler that has `set_epoch` was last told, or began with if that is known."""
        return {
            name: 0 if as_made and isinstance(it, data.DistributedSampler) else it.epoch
            for name, it in self._told_epochs.items()
        }

    def set_epochs(self, epochs: dict[str, int]) -> None:
        """Lightning tells the samplers of a resumed epoch only after it has called `iter()`."""
        for name, sampler in self._told_epochs.items():
            if epochs.get(name, sampler.epoch) != sampler.epoch:
                sampler.set_epoch(epochs[name])
