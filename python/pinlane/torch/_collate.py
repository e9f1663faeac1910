"""Collation into an arena: when it is allowed, and the hook that brings it to a `collate_fn`."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.data._utils import collate

from .. import _native
from .._tensor_packing import DTYPES
from ._random import numpy  # type: ignore[attr-defined]

_TORCH_ENTRIES: dict[Any, Any] = {
    torch.Tensor: collate.collate_tensor_fn,
    float: collate.collate_float_fn,
    int: collate.collate_int_fn,
    str: collate.collate_str_fn,
    bytes: collate.collate_str_fn,
}
NUMPY_TYPES: frozenset[type] = frozenset()
"""Those that the native module may stack."""
if numpy:
    _TORCH_ENTRIES[numpy.ndarray] = collate.collate_numpy_array_fn
    _TORCH_ENTRIES[numpy.bool_, numpy.number, numpy.object_] = collate.collate_numpy_scalar_fn
    _SCALARS = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
    NUMPY_TYPES = frozenset({numpy.ndarray, *(numpy.dtype(it).type for it in _SCALARS.split())})

_NATIVE_TYPES = (torch.Tensor, float, int, bool, str, bytes, list, tuple, dict, *NUMPY_TYPES)

_worker: _native.Worker | None = None
_checked_map: dict[Any, Any] = {}
_map_is_torchs = False


def may_collate_natively() -> bool:
    """Whether `default_collate` would treat every type that we know as it does out of the box."""
    global _checked_map, _map_is_torchs
    entries = collate.default_collate_fn_map
    if entries != _checked_map:
        _checked_map = dict(entries)
        _map_is_torchs = all(
            _UNHOOKED.get(entries.get(key), entries.get(key)) is function
            for key, function in _TORCH_ENTRIES.items()
        ) and not any(
            issubclass(native, key)
            for key in entries.keys() - _TORCH_ENTRIES.keys()
            for native in _NATIVE_TYPES
        )
    return _map_is_torchs and not torch._C._is_torch_function_mode_enabled()


def may_replace_torch() -> bool:
    """Whether no mode of this thread would notice that torch's operations are left out."""
    return (
        may_collate_natively()
        and not torch._C._len_torch_dispatch_stack()
        and forward_ad._current_level < 0
        and torch._C._get_default_device() == "cpu"
    )


def install_hook(worker: _native.Worker) -> None:
    """Makes `default_collate` and `empty` use this worker's arenas."""
    global _worker
    _worker = worker
    entries = collate.default_collate_fn_map
    for key, function in list(entries.items()):
        for hook, replaced in _UNHOOKED.items():
            if function is replaced:
                entries[key] = hook


def _stack(batch: Any) -> torch.Tensor | None:
    # A child that the worker forked has no arena, nor has a worker that is leaving.
    with suppress(_native.Error, _native.ClosedError):
        return _worker.stack(batch) if _worker else None
    return None


def _collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if (stacked := _stack(batch)) is not None:
        return stacked
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    # In a worker torch's own would cast everything to the first dtype, and make a segment.
    return torch.stack(batch, 0).contiguous()


def _collate_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    # torch hands arrays on to the entry for tensors.
    is_ours = collate_fn_map and collate_fn_map.get(torch.Tensor) is _collate_tensors
    if is_ours and (stacked := _stack(batch)) is not None:
        return stacked
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


_UNHOOKED: dict[Any, Any] = {
    _collate_tensors: collate.collate_tensor_fn,
    _collate_arrays: collate.collate_numpy_array_fn,
}


def empty(shape: int | Sequence[int], *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.empty`. In a worker it lies in an arena, and is sent without a copy.

    It is copied after all if the worker still refers to it when the batch is sent.
    """
    dtype = dtype or torch.get_default_dtype()
    sizes = [operator.index(it) for it in (shape if isinstance(shape, Sequence) else [shape])]
    if _worker and dtype in DTYPES and min(sizes, default=0) >= 0:
        with suppress(_native.Error, _native.ClosedError):
            return _worker.empty(sizes, DTYPES[dtype])
    return torch.empty(sizes, dtype=dtype, device="cpu")
