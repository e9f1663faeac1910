"""What passes between the consumer and its workers, besides batches."""

import io
import pickle
import reprlib
from typing import Any, NamedTuple

import torch

from .._native import pickle_indices


class Plan(NamedTuple):
    workers: int
    prefetch: int
    to_whoever_is_free: bool
    in_order: bool
    respawns: bool
    can_always_replay: bool
    """False for a stream whose dataset has no state of its own."""


class Setup(NamedTuple):
    """What whoever reads the dataset must know about an epoch."""

    epoch: int
    batch_seed: int | None
    """From which each batch's seed follows, with `seeding="batch"`."""
    shared_seed: int | None
    """For a DataPipe's shufflers."""
    stream_batch_size: int | None
    """`None` for a map-style dataset, and without batching."""
    rank: int


class OrderWriter(pickle.Pickler):
    """Pickles indices. A tensor goes by value, since it may be a slice of the whole permutation."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.layout is not torch.strided:
            return NotImplemented
        if obj.is_cpu and obj.dtype in (torch.int64, torch.int32, torch.bool):
            return _index_tensor, (obj.tolist(), obj.dtype, tuple(obj.shape))
        return obj.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def write(self, index: Any) -> bytes:
        if pickled := pickle_indices(index):
            return pickled
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(index)
        return self._file.getvalue()


def _index_tensor(items: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(items, dtype=dtype, device="cpu").reshape(shape)


_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 1024
_SHORT.maxother = _SHORT.maxstring = 4096


def describe_batch(number: int, index: Any, is_stream: bool) -> str:
    if is_stream:
        return "the next batch of its stream"
    return f"batch {number}, indices {_SHORT.repr(index)}"
