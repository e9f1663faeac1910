"""A queue between processes, in the place of `multiprocessing.Queue`."""

import operator
import os
import sys
import threading
import weakref
from queue import Empty, Full
from types import GenericAlias
from typing import Any

from . import _native
from ._descriptors import Depot
from ._interrupts import is_interrupt
from ._queue_packing import ItemPacker, ItemUnpacker

_UNPACKER = ItemUnpacker()
# The queues that this process has made. One stays here for good once another process may know it.
_made: dict[str, _native.Queue] = {}
_pid, _forks = os.getpid(), 0


class _ThreadState(threading.local):
    """A thread's ends, by process id, since a forked child needs its own.

    A call that waits occupies its end. So threads share a putter only if the queue is never full.
    """

    def __init__(self, depot: Depot | None, putters: dict[int, _native.Putter] | None) -> None:
        self.packer = ItemPacker(depot)
        self.putters = {} if putters is None else putters
        self.getters: dict[int, _native.Getter] = {}


class Queue:
    """`multiprocessing.Queue`, with the arrays and tensors of each item in shared memory.

    `put` takes a snapshot, except of tensors that you have shared with `share_memory_()`. An item
    outlives its putter, and a killed process blocks nobody. The queue lasts as long as the process
    that made it; after that its calls raise `ClosedError` or `PeerDiedError`.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, maxsize: int = 0) -> None:
        maxsize = min(max(operator.index(maxsize), 0), sys.maxsize)
        made = _native.Queue(maxsize)
        _made[made.name] = made
        self.__setstate__((made.name, maxsize, Depot.of_this_process()))
        self._ending = weakref.finalize(self, _end_unless_forked, made.name, _forks)
        self._ending.atexit = False

    def __getstate__(self) -> tuple[str, int, Depot | None]:
        if ending := getattr(self, "_ending", None):
            ending.detach()
        return self._name, self._maxsize, self._depot

    def __setstate__(self, state: tuple[str, int, Depot | None]) -> None:
        self._name, self._maxsize, self._depot = state
        self._drop_ends()
        self._closed_in: int | None = None

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """Adds an item. Raises `queue.Full` if there is no room for it in time."""
        self._check_open()
        thread = self._thread
        packer = thread.packer
        try:
            putter = thread.putters.get(_pid) or self._open_putter()
            putter.put(obj, _seconds(block, timeout), packer)
        except Exception as error:
            packer.take_back()
            if isinstance(error, TimeoutError) and not is_interrupt(error):
                raise Full from None
            _explain_end(error)
            raise
        finally:
            packer.references.clear()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Takes the oldest item. Raises `queue.Empty` if none comes in time."""
        self._check_open()
        getters = self._thread.getters
        try:
            getter = getters.get(_pid) or getters.setdefault(_pid, _native.Getter(self._name))
            return getter.get(_seconds(block, timeout), _UNPACKER)
        except Exception as error:
            if isinstance(error, TimeoutError) and not is_interrupt(error):
                raise Empty from None
            # A getter that could not map an item, for lack of descriptors or memory, stays failed.
            getters.pop(_pid, None)
            _explain_end(error)
            raise

    def put_nowait(self, obj: Any) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        try:
            return (self._thread.putters.get(_pid) or self._open_putter()).size()
        except Exception as error:
            _explain_end(error)
            raise

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return 0 < self._maxsize <= self.qsize()

    def close(self) -> None:
        """Ends this process's use of the queue. The items stay, and other processes go on."""
        self._closed_in = _pid
        self._drop_ends()

    def join_thread(self) -> None:
        """Does nothing: an item is in the queue when `put` returns."""

    def cancel_join_thread(self) -> None:
        """Does nothing: no exit ever waits for the queue."""

    def _check_open(self) -> None:
        if self._closed_in == _pid:
            raise ValueError(f"Queue {self!r} is closed")

    def _drop_ends(self) -> None:
        self._thread = _ThreadState(self._depot, None if self._maxsize else {})

    def _open_putter(self) -> _native.Putter:
        return self._thread.putters.setdefault(_pid, _native.Putter(self._name))


def _explain_end(error: Exception) -> None:
    """The native ends speak of a receiver and a name that the user has never seen."""
    if isinstance(error, (_native.ClosedError, _native.PeerDiedError)):
        error.args = ("the process that made this queue has ended, and the queue with it",)


def _seconds(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    return None if timeout is None else max(timeout, 0)


def _end_unless_forked(name: str, forks: int) -> None:
    if forks == _forks:
        del _made[name]


def _count_fork() -> None:
    global _forks
    _forks += 1


def _renew_pid() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_renew_pid)
