"""Batches for the peers that leave collation to their user. Their workers need no torch for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from workloads import Workload


def map_fields(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: function(field) for key, field in batch.items()}
    return [function(field) for field in batch]


def _stack(column: Sequence[Any]) -> np.ndarray:
    if isinstance(column[0], int):
        return np.array(column)
    # Several times faster than `np.stack` or `torch.stack` on small samples.
    return np.concatenate(column).reshape(len(column), *column[0].shape)


def collate_arrays(samples: Sequence[Any]) -> Any:
    if isinstance(samples[0], dict):
        return {key: _stack([sample[key] for sample in samples]) for key in samples[0]}
    return [_stack(column) for column in zip(*samples, strict=True)]


@dataclass(frozen=True)
class Batches:
    """A dataset's batches, by number."""

    dataset: Workload
    collate_fn: Callable[[list[Any]], Any] | None
    """Over torch's tensors. Without one, the samples are NumPy arrays."""

    def __len__(self) -> int:
        return len(self.dataset) // self.dataset.batch_size

    def __getitem__(self, number: int) -> Any:
        dataset, size = self.dataset, self.dataset.batch_size
        samples = [dataset[index] for index in range(number * size, (number + 1) * size)]
        return (self.collate_fn or collate_arrays)(samples)

    def as_arrays(self, number: int) -> Any:
        """Arrays cross between processes more cheaply than tensors, which take a segment each."""
        return map_fields(np.asarray, self[number]) if self.collate_fn else self[number]

    def bytes_each(self) -> int:
        batch = self.as_arrays(0)
        return sum(it.nbytes for it in (batch.values() if isinstance(batch, dict) else batch))
