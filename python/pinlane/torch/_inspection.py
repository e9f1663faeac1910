"""What `Cached` can learn of a dataset from its attributes, without making a sample."""

import functools
import inspect
import math
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import torch

from .._digest import digest
from .._interrupts import ignoring
from . import _random
from ._random import numpy  # type: ignore[attr-defined]

# A search through a dataset's attributes visits this many objects, and this many in each container.
_MOST_OBJECTS, _MOST_ITEMS = 4096, 64
# Of a larger table, evenly spaced rows stand for the whole.
_MOST_ROWS, _MOST_BYTES = 100_000, 16 << 20


def _parts(path: str, obj: Any) -> list[tuple[str, Any]]:
    kind = type(obj)
    if issubclass(kind, dict):
        return [(f"{path}[{key!r}]", it) for key, it in islice(dict.items(obj), _MOST_ITEMS)]
    if kind in (list, tuple):
        return [(f"{path}[{at}]", it) for at, it in enumerate(obj[:_MOST_ITEMS])]
    if kind is FunctionType:
        parts = [(f"a default of {path}", obj.__defaults__)]
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with ignoring(ValueError):  # The variable has no value yet.
                parts.append((name, cell.cell_contents))
        return parts
    if kind is MethodType:
        return [(f"{path}.__self__", obj.__self__)]
    if kind is functools.partial:
        return [(f"{path}.{name}", getattr(obj, name)) for name in ("func", "args", "keywords")]
    if kind.__dictoffset__ and not (inspect.ismodule(obj) or inspect.isclass(obj)):
        return [(f"{path}.{key}", it) for key, it in getattr(obj, "__dict__", {}).items()]
    return []


def _reachable(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The objects in and under a dataset's attributes, nearest first, each with its path."""
    waiting, seen = deque([("dataset", dataset)]), {id(dataset)}
    while waiting:
        path, obj = waiting.popleft()
        yield path, obj
        for part in _parts(path, obj):
            if id(part[1]) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(part[1]))
                waiting.append(part)


def datasets_in(dataset: Any) -> dict[str, Any]:
    """The dataset and those that it wraps, by their paths."""
    found = _reachable(dataset)
    return {at: it for at, it in found if it is dataset or isinstance(it, torch.utils.data.Dataset)}


def _is_generator(obj: Any) -> bool:
    """`isinstance` asks an object for its class, and a lazy module or a proxy may then fail."""
    with ignoring(Exception):
        return _random.is_generator(obj)
    return False


def own_generators(dataset: Any) -> dict[str, Any]:
    return {path: it for path, it in _reachable(dataset) if _is_generator(it)}


def module_generators(dataset: Any) -> dict[str, Any]:
    """The generators in the classes and modules from which the dataset's parts come."""
    scopes: dict[str, Any] = {}
    for _, obj in _reachable(dataset):
        if type(obj) is FunctionType:
            scopes[obj.__module__] = obj.__globals__
        elif not _is_generator(obj):
            for cls in type(obj).__mro__:
                scopes[cls.__qualname__] = vars(cls)
                scopes[cls.__module__] = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return {
        f"{scope}.{name}": it
        for scope, names in scopes.items()
        for name, it in list(names.items())
        if _is_generator(it) and not _random.global_name(it)
    }


def describe(dataset: Any) -> str:
    """Its class, its length, and a hash of the numbers that it holds for each sample.

    Datasets that differ in a few labels would pass a comparison of some samples. Text is left out,
    since two jobs may spell the path of one file differently.
    """
    lengths = set()
    for it in datasets_in(dataset).values():
        with ignoring(TypeError):
            lengths.add(len(it))
    tables = {path: _table(it, lengths) for path, it in _reachable(dataset)}
    tables = {path: it for path, it in tables.items() if it is not None}
    text = f"{type(dataset).__qualname__} of {len(dataset)} samples"
    if tables:
        text += f", whose numbers in {', '.join(sorted(tables)[:8])} hash to {digest(tables):x}"
    return text


def _table(obj: Any, lengths: set[int]) -> Any:
    """The numbers in `obj`, or `None` unless it has some in a row for each sample."""
    kind = type(obj)
    if kind in (list, tuple) and obj and len(obj) in lengths:
        numbers = [it for row in obj[:: math.ceil(len(obj) / _MOST_ROWS)] for it in _numbers(row)]
        return repr(numbers) if numbers else None
    is_array = numpy and kind is numpy.ndarray and obj.dtype.kind in "biuf"
    is_tensor = kind is torch.Tensor and obj.is_cpu and obj.layout is torch.strided
    if (is_array or (is_tensor and not obj.is_nested)) and obj.ndim and len(obj) in lengths:
        return obj[:: math.ceil(obj.nbytes / _MOST_BYTES) or 1]
    return None


def _numbers(row: Any) -> list[Any]:
    """A label may be a row itself, or lie in one."""
    kind = type(row)
    items = row.values() if kind is dict else row if kind in (list, tuple) else (row,)
    kinds = (int, float, numpy.number) if numpy else (int, float)
    return [it for it in islice(items, _MOST_ITEMS) if issubclass(type(it), kinds)]
