"""A list that all processes read from one copy."""

import io
import pickle
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        _check_items(items)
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


def _check_items(items: object) -> None:
    """These are iterable, but not over what the user means to keep."""
    kind = type(items).__name__
    if isinstance(items, Mapping):
        raise TypeError(
            f"a SharedList of a {kind} would keep only its keys: pass its .items(), .values() or "
            ".keys(), and read them by position"
        )
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(
            f"a SharedList of one {kind} would take it apart: pass a list of them, such as [text] "
            "or text.splitlines()"
        )


class _ItemPickler(pickle.Pickler):
    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, item: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.dump(item)
        self.memo = {}
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        """torch would pickle a whole table with each of its rows."""
        torch = sys.modules.get("torch")
        if not (torch and type(obj) is torch.Tensor and obj.layout is torch.strided):
            return NotImplemented
        is_bare = not (obj.is_nested or obj.requires_grad or obj.__dict__)
        if is_bare and obj.untyped_storage().nbytes() > 2 * obj.nbytes:
            return obj.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _build_or_wait(builder: _native.ListBuilder, items: Iterable[Any]) -> bool:
    """Says whether this process built the list."""
    try:
        while not builder.is_finished():
            if builder.try_take_turn():
                for pickled in map(_ItemPickler().dumps, items):
                    builder.push(pickled)
                builder.finish()
                return True
            time.sleep(_POLL_SECONDS)
        return False
    finally:
        # A traceback may keep the builder for long.
        builder.end_turn()


def _look_alike(items: Sequence[Any], shared: Sequence[Any]) -> bool:
    """Compares every item of a list or a tuple, and three of a sequence that may be slow."""
    count, dumps = len(shared), _ItemPickler().dumps

    def is_same(at: int) -> bool:
        # Equal items may have different pickles, but a digest takes several times as long.
        ours, theirs = dumps(items[at]), shared[at]
        return ours == dumps(theirs) or digest(pickle.loads(ours)) == digest(theirs)

    places = (
        range(count) if isinstance(items, (list, tuple)) else (0, count // 2, count - 1)[:count]
    )
    return len(items) == count and all(map(is_same, places))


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
