"""Recognising a stock `TensorDataset`, whose batches the native module gathers in one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from ._collate import may_replace_torch
from ._random import numpy  # type: ignore[attr-defined]

Tables = tuple[tuple[Any, ...], list[Any]]
"""A dataset's tensors, and the indices of each `Subset` around it, from the outermost."""

NUMPY_INDICES = frozenset({numpy.int64, numpy.int32} if numpy else ())
_SEQUENCES = frozenset({list, tuple, range, torch.Tensor, *([numpy.ndarray] if numpy else ())})


def _if_stock(function: Callable[..., Any]) -> object:
    """The function, unless the program replaced torch's own before this import."""
    is_stock = getattr(function, "__globals__", {}).get("__name__") == Subset.__module__
    return function if is_stock else object()


_GET_ROW = _if_stock(TensorDataset.__getitem__)
_GET_ITEM, _GET_ITEMS = _if_stock(Subset.__getitem__), _if_stock(Subset.__getitems__)
_INDEX_TENSOR = torch._C.TensorBase.__getitem__


def may_have_tables(dataset: Any) -> bool:
    return type(dataset) in (Subset, TensorDataset)


def tables_of(dataset: Any) -> Tables | None:
    """`None` if reading a sample might run any code but torch's own.

    Ask for each batch, since a program may change a dataset or a class at any time.
    """
    subsets: list[Any] = []
    while type(dataset) is Subset:
        is_stock = Subset.__getitem__ is _GET_ITEM and Subset.__getitems__ is _GET_ITEMS
        indices = dataset.indices
        if not is_stock or "__getitems__" in vars(dataset) or type(indices) not in _SEQUENCES:
            return None
        subsets.append(indices)
        dataset = dataset.dataset
    if (
        type(dataset) is TensorDataset
        and TensorDataset.__getitem__ is _GET_ROW
        and not hasattr(dataset, "__getitems__")
        and type(dataset.tensors) in (tuple, list)
        and torch.Tensor.__getitem__ is _INDEX_TENSOR
        and may_replace_torch()
    ):
        return tuple(dataset.tensors), subsets
    return None
