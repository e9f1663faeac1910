"""The user's datasets, samplers and iterators: restoring their state, and checking a replay."""

import ctypes
import dataclasses
import pickle
import zlib
from array import array
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from numbers import Integral, Real
from typing import Any

import torch

from .._interrupts import ignoring

# How many items of a container or an array go into a checksum, and how deep it looks.
_SAMPLED, _DEPTH = 32, 4


def has_state(obj: object) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


class _StatePickler(pickle.Pickler):
    """Writes a plain tensor's bytes from where they lie. torch would copy them twice first."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.layout is not torch.strided or not obj.is_cpu:
            return NotImplemented
        is_odd = obj.is_nested or obj.is_quantized or obj.requires_grad or vars(obj)
        if is_odd or obj.is_conj() or obj.is_neg() or not (obj.is_contiguous() and obj.numel()):
            return NotImplemented
        memory = (ctypes.c_char * obj.nbytes).from_address(obj.data_ptr())
        return _tensor_from, (pickle.PickleBuffer(memory), obj.dtype, tuple(obj.shape))


def _tensor_from(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()


class Pickled:
    """A state, in the pieces that pickle writes. It shares those that an earlier one has too.

    A large state is mostly a permutation, which stays the same for the whole epoch.
    """

    def __init__(self, state: Any, earlier: "Pickled | None") -> None:
        self.pieces: list[bytes] = []
        self._earlier = iter(earlier.pieces if earlier else ())
        _StatePickler(self, pickle.HIGHEST_PROTOCOL).dump(state)
        del self._earlier
        self.size = sum(map(len, self.pieces))

    def write(self, data: Any) -> None:
        new, old = pickle.PickleBuffer(data).raw(), next(self._earlier, b"")
        self.pieces.append(old if len(old) == len(new) and old.startswith(new) else bytes(new))

    def load(self) -> Any:
        return pickle.loads(b"".join(self.pieces))


def pickled_state(obj: Any, earlier: Pickled | None = None) -> Pickled | None:
    return Pickled(obj.state_dict(), earlier) if has_state(obj) else None


def state_before_use(obj: Any, earlier: Pickled | None = None) -> Pickled | None:
    """`None` also for an object that has no state until it has been iterated over."""
    with ignoring(Exception):
        return pickled_state(obj, earlier)
    return None


def is_same(one: Any, other: Any) -> bool:
    """Compares states by value. The pickles of equal tensors differ, by their addresses."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if pickle.dumps(one) == pickle.dumps(other):
        return True
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return isinstance(one, str | bytes) and one == other


def load_state(obj: Any, state: Any) -> None:
    """One that is its own iterator may open in `iter()` the source that the state refers to."""
    if hasattr(obj, "__next__") and hasattr(obj, "__iter__"):
        iter(obj)
    obj.load_state_dict(state)


def undo_restart(obj: Any, iterator: Any, state: Any) -> None:
    """One that is its own iterator may have started over in `iter()`, after `state` was loaded."""
    if iterator is obj and not is_same(obj.state_dict(), state):
        obj.load_state_dict(state)


def checksum_of_indices(index: Any, checksum: int) -> int:
    numbers = index.tolist() if hasattr(index, "tolist") else index
    items = numbers if isinstance(numbers, list | tuple) else [numbers]
    with suppress(TypeError, OverflowError):
        return zlib.crc32(array("q", items), checksum)
    return zlib.crc32(ascii([_outline(it) for it in items]).encode(), checksum)


def checksum_of_sample(sample: Any, checksum: int) -> int:
    return zlib.crc32(ascii(_outline(sample)).encode(), checksum)


def _outline(obj: Any, depth: int = _DEPTH) -> Any:
    """A few values that tell samples apart, and are the same in every process."""
    if isinstance(obj, str | bytes):
        return obj[:1024]
    if isinstance(obj, Real):
        # The last digits may differ between processors.
        return int(obj) if isinstance(obj, Integral) else f"{float(obj):.4g}"
    if isinstance(obj, torch.Tensor) and (obj.layout is not torch.strided or obj.is_nested):
        return None
    if isinstance(obj, torch.Tensor) or hasattr(obj, "__array_struct__"):
        flat = obj.dequantize() if getattr(obj, "is_quantized", False) else obj
        flat = flat.reshape(-1)
        obj = flat[:: len(flat) // _SAMPLED + 1].tolist()
    elif isinstance(obj, Mapping):
        obj = list(islice(obj.values(), _SAMPLED))
    elif dataclasses.is_dataclass(obj):
        obj = [getattr(obj, it.name, None) for it in dataclasses.fields(obj)]
    elif hasattr(obj, "tobytes"):
        return zlib.crc32(obj.tobytes())
    if depth and isinstance(obj, list | tuple):
        return [_outline(it, depth - 1) for it in obj[:: len(obj) // (_SAMPLED + 1) + 1]]
    return None
