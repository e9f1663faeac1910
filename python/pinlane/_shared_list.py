"""A list that all processes read from one copy."""

import pickle
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from . import _native
from ._digest import digest

Item = TypeVar("Item")

_POLL_SECONDS = 0.02


def store_name(name: str | None) -> str:
    """The user's name for a store, or one that nobody else will give."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    return f"unnamed-{secrets.token_hex(16)}" if name is None else name


class SharedList(_native.PickleList, Sequence[Item]):
    """A read-only sequence of picklable items in shared memory. Each read unpickles a fresh copy.

    `items` is read one item at a time, so a generator's items are never all in memory twice. The
    list pickles as a handle, which is good while any process has the list.

    Of the processes that give the same `name`, one builds the list. The others wait for it and do
    not iterate over `items`, unless that one fails or dies.
    """

    _name: str

    def __new__(cls, items: Iterable[Item], *, name: str | None = None) -> "SharedList[Item]":
        name = store_name(name)
        builder = _native.ListBuilder(name)
        is_builder = _build_or_wait(builder, items)
        shared: SharedList[Item] = _over(cls, builder, name)
        if not is_builder and isinstance(items, Sequence) and not _look_alike(items, shared):
            raise FileExistsError(
                f"the name {name!r} is in use for a list of {len(shared)} other items; give "
                f"these {len(items)} their own name"
            )
        return shared

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (type(self), self._name), vars(self)

    def __repr__(self) -> str:
        return f"<pinlane.SharedList {self._name!r} of {len(self)} items>"


def _build_or_wait(builder: _native.ListBuilder, items: Iterable[Any]) -> bool:
    """Says whether this process built the list."""
    try:
        while not builder.is_finished():
            if builder.try_take_turn():
                for item in items:
                    builder.push(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
                builder.finish()
                return True
            time.sleep(_POLL_SECONDS)
        return False
    finally:
        # A traceback may keep the builder for long.
        builder.end_turn()


def _look_alike(items: Sequence[Any], shared: Sequence[Any]) -> bool:
    """Compares the lengths, and the first, middle and last items."""
    count = len(shared)
    return len(items) == count and all(
        digest(pickle.loads(pickle.dumps(items[at], pickle.HIGHEST_PROTOCOL))) == digest(shared[at])
        for at in (0, count // 2, count - 1)[:count]
    )


def _over(cls: Any, builder: _native.ListBuilder, name: str) -> Any:
    shared = _native.PickleList.__new__(cls, builder)
    shared._name = name
    return shared


def _join(cls: type, name: str) -> Any:
    builder = _native.ListBuilder(name)
    if not builder.is_finished():
        raise FileNotFoundError(
            f"no process on this machine has the SharedList {name!r} any more. Its pickle is "
            "only a handle: to save or send the items, pickle list(shared)"
        )
    return _over(cls, builder, name)
