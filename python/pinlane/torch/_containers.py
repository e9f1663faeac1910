"""Walking the containers of a batch."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

HOLDERS: dict[type, tuple[str, ...]] = {}
"""Exact types whose `pin_memory` only pins these attributes. They are walked as containers."""


def replace_plain(data: Any, replace: Callable[[Any], Any]) -> Any:
    """Replaces every item of built-in lists, tuples and dicts, at any depth."""
    cls = type(data)
    if cls is list or cls is tuple:
        return cls([replace_plain(item, replace) for item in data])
    if cls is dict:
        return {key: replace_plain(item, replace) for key, item in data.items()}
    return replace(data)


def replace_pinnable(data: Any, replace: Callable[[Any], Any]) -> Any:
    """Replaces whatever has `pin_memory`, as far as torch looks. Containers keep their types."""
    if names := HOLDERS.get(type(data)):
        holder = copy.copy(data)
        for name in names:
            setattr(holder, name, replace_pinnable(getattr(data, name), replace))
        return holder
    if hasattr(data, "pin_memory"):
        return replace(data)
    if isinstance(data, Mapping):
        old = dict(data.items())
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray | range):
        old = dict(enumerate(data))
    else:
        return data
    new = {key: replace_pinnable(item, replace) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return data
    items = new if isinstance(data, Mapping) else list(new.values())
    cls: Any = type(data)
    try:
        if isinstance(data, MutableMapping | MutableSequence):
            clone = copy.copy(data)
            for key, item in new.items():
                clone[key] = item
            return clone
        return cls(*items) if hasattr(data, "_fields") else cls(items)
    except TypeError:
        return items
