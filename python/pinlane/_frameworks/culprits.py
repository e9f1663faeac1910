"""Naming the attribute that keeps an object from working in a worker."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

# A search follows a failure, and must not take long on a dataset of millions of items.
_MAX_ITEMS, _MAX_OBJECTS = 1000, 200_000


def device_state(roots: dict[str, Any]) -> str | None:
    """The path of a tensor, generator or stream that is not on the host, and its device."""

    def is_on_device(obj: Any) -> bool:
        is_placed = issubclass(type(obj), torch.Tensor | torch.Generator | torch.Stream)
        return is_placed and obj.device.type != "cpu"

    found = _find(roots, is_on_device)
    return found and f"{found[0]} is on {found[1].device}"


def unpicklable(roots: dict[str, Any]) -> str | None:
    """The path of the object at which pickling fails."""
    pickler = _Tracer(io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump(roots)
    except Exception:
        found = _find(roots, lambda obj: obj is pickler.latest)
        return found and found[0]
    return None


class _Tracer(pickle.Pickler):
    latest: Any = None

    def persistent_id(self, obj: Any) -> Any:
        """Passes over what only the start of a process can pickle."""
        self.latest = obj
        is_special = issubclass(type(obj), torch.Tensor | torch.UntypedStorage)
        return 0 if is_special or type(obj).__module__.startswith("multiprocessing") else None


def _find(roots: dict[str, Any], matches: Callable[[Any], bool]) -> tuple[str, Any] | None:
    """Breadth first, for the shortest path."""
    queue = deque(roots.items())
    seen = {id(obj): obj for obj in roots.values()}
    while queue:
        path, obj = queue.popleft()
        if matches(obj):
            return path, obj
        for step, part in _parts(obj):
            if id(part) not in seen and len(seen) < _MAX_OBJECTS:
                seen[id(part)] = part
                queue.append((path + step, part))
    return None


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the object's own code: fastai's forward unknown attributes, and index lazily."""
    kind = type(obj)
    if issubclass(kind, dict):
        pairs = zip(range(_MAX_ITEMS), dict.items(obj), strict=False)
        yield from ((f"[{key!r}]", item) for _, (key, item) in pairs)
    elif issubclass(kind, list | tuple):
        items = list.__iter__(obj) if issubclass(kind, list) else tuple.__iter__(obj)
        yield from ((f"[{at}]", item) for at, item in zip(range(_MAX_ITEMS), items, strict=False))
    elif kind is MethodType:
        yield ".__self__", obj.__self__
    if kind.__dictoffset__ and not issubclass(kind, type | ModuleType | FunctionType):
        attributes = object.__getattribute__(obj, "__dict__")
        yield from ((f".{name}", value) for name, value in attributes.items())
