"""A consumer's side of `serve`.

A consumer is subscribed only while it reads an epoch or waits for one. So one that has broken out
of an epoch holds nobody up until the next.
"""

import operator
import os
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .. import _native
from .._channel import End, Sender
from .._interrupts import ignoring, is_interrupt, note_handlers
from .._values import Tagged
from ._errors import raise_reported
from ._placement import Placement
from ._server import BEGIN, END, HELLO, LEAVE, READY, control_name
from ._session import Options

# How many batches are taken early, if they have come, for the stage to pin or upload.
_AHEAD = 2
# While a consumer subscribes, it looks this often whether the server is still there.
_SUBSCRIBE_SECONDS = 1
_SERVER_GONE = (_native.ClosedError, _native.PeerDiedError)
_SERVERS_OWN = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "num_workers")


class SharedLoader(End):
    """The batches of the loader that `serve` runs under `name`, which has `timeout` s to appear.

    Each `for` loop is one epoch, which starts when every consumer has begun its loop. Batches are
    this process's own, to keep and to change. `pin_memory` and `device` are as in a `DataLoader`.
    Close it when you have no more epochs to read, or the others will wait for you.
    """

    def __init__(
        self,
        name: str,
        *,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        timeout: float | None = 30,
    ) -> None:
        self.name, self.pin_memory = name, pin_memory
        self._placement = Placement(Options(device=device), "")
        self._current: weakref.ref[_Epoch] | None = None
        self._epoch: int | None = None
        self._counts: Counter[str] = Counter()
        self._wait_seconds = 0.0
        try:
            self._control = Sender(control_name(name), timeout=timeout)
        except TimeoutError:
            raise TimeoutError(
                f"no server of {name!r} answered in {timeout} s: another process must call "
                f"pinlane.torch.serve(loader, {name!r})"
            ) from None
        self._end = self._control._end
        self._replies = self._control.replies(timeout=timeout)
        self._control.send((HELLO,))
        self._length: int | None = self._replies.recv()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"the loader that is served as {self.name!r} has no length")
        return self._length

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if name in _SERVERS_OWN:
                message += ": it belongs to the loader that serve() runs, in another process"
            raise AttributeError(message)

    def set_epoch(self, epoch: int) -> None:
        """Has the server call `set_epoch` on its loader, or on its samplers and its dataset."""
        self._epoch = operator.index(epoch)

    def __iter__(self) -> Iterator[Any]:
        note_handlers()
        self._leave_epoch("iter() has since been called again")
        self._placement.settle(self.pin_memory, has_workers=False)
        epoch = _Epoch(self)
        self._current = weakref.ref(epoch)
        return epoch

    def stats(self) -> dict[str, Any]:
        """This consumer's counters: batches, epochs, and the time that it waited for the server."""
        batches = self._counts["batches"]
        stats = {
            "batches": batches,
            "epochs": self._counts["epochs"],
            "wait_seconds": self._wait_seconds,
            "routes": +Counter(shared=batches),
            "route_reason": "batches come from the server's shared memory",
        }
        return self._placement.amend_stats(stats)

    def close(self) -> None:
        """Leaves the other consumers. The batches that you hold stay valid."""
        self._leave_epoch("the loader is closed")
        self._replies.close()
        super().close()

    def _leave_epoch(self, reason: str) -> None:
        if self._current and (epoch := self._current()) is not None:
            epoch.leave(reason)

    def _subscribe(self) -> _native.Subscriber:
        while True:
            # This raises if the server has gone.
            with ignoring(TimeoutError):
                self._replies.recv(timeout=0)
            with ignoring(TimeoutError):
                return _native.Subscriber(self.name, _SUBSCRIBE_SECONDS, False, False, False, {})


@dataclass
class _Taken:
    """A batch or a marker, with what a `Stage` reads of a loader's `Taken`."""

    batch: Any
    is_packed: bool
    turn: int = 0
    placed: Any = None
    is_batch: bool = True
    on_device: bool = False
    pageable: bool = True


class _Epoch:
    """An interrupt may end `__next__` anywhere. A batch leaves `_taken` only as it is returned."""

    def __init__(self, loader: SharedLoader) -> None:
        self._loader, self._pid, self._epoch = loader, os.getpid(), loader._epoch
        self._ticket = secrets.randbits(63)
        self._subscriber: _native.Subscriber | None = None
        self._has_asked = self._has_begun = self._has_ended = self._has_left = False
        self._why_left: str | None = None
        # What has come and has not been returned. The first is that of `_turn`.
        self._arrivals: list[tuple[Any, bool]] = []
        self._taken: dict[int, Any] = {}
        self._turn = 0
        self._to_place: SimpleQueue[Any] = SimpleQueue()
        self._is_placed = loader._placement.is_needed_for(_wrap(None, False, 0))
        self._stage = loader._placement.stage(partial(_look_ahead, self._to_place))

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._why_left:
            raise RuntimeError(f"this epoch cannot go on: {self._why_left}")
        loader, started = self._loader, time.perf_counter()
        try:
            taken = self._take()
        except _SERVER_GONE as error:
            raise _native.PeerDiedError(f"the server of {loader.name!r} has ended") from error
        finally:
            loader._wait_seconds += time.perf_counter() - started
        if not taken.is_batch:
            self._raise(taken.batch)
        batch = self._stage.place(taken)
        loader._counts["batches"] += 1
        del self._arrivals[0], self._taken[self._turn]
        self._turn += 1
        return batch

    def _raise(self, marker: Tagged) -> NoReturn:
        if marker.tag == END:
            self._has_ended = True
            self.leave("it is over")
            raise StopIteration
        try:
            raise_reported(marker.value)
        except Exception as error:
            if not is_interrupt(error):
                del self._arrivals[0], self._taken[self._turn]
                self._turn += 1
            raise

    def _take(self) -> Any:
        subscriber = self._subscriber = self._subscriber or self._loader._subscribe()
        if not self._has_begun:
            self._await_beginning(subscriber)
        # Pinning or uploading copies torch's tensors anyway.
        copies = not self._is_placed, True
        if not self._arrivals:
            subscriber.recv_into(self._arrivals, None, *copies)
        # The server's end is met again once the batches before it have been returned.
        with ignoring(TimeoutError, *_SERVER_GONE):
            while self._is_placed and len(self._arrivals) <= _AHEAD and not self._has_end():
                subscriber.recv_into(self._arrivals, 0, *copies)
        for turn, arrival in enumerate(self._arrivals, self._turn):
            if turn not in self._taken:
                taken = _wrap(*arrival, turn)
                if self._is_placed:
                    self._to_place.put(taken)
                self._taken[turn] = taken
        return self._taken[self._turn]

    def _has_end(self) -> bool:
        return _is_marker(self._arrivals[-1][0], END)

    def _await_beginning(self, subscriber: _native.Subscriber) -> None:
        """Asks for the next epoch, and drops what is left of the one that the others read."""
        loader, arrivals = self._loader, self._arrivals
        if not self._has_asked:
            loader._control.send((READY, self._ticket, self._epoch))
            self._has_asked = True
        while not (arrivals and self._is_own_beginning(arrivals[0][0])):
            arrivals.clear()
            subscriber.recv_into(arrivals, None, False, False)
        _, epoch, loader._length = arrivals[0][0].value
        if self._epoch not in (None, epoch):
            self.leave(reason := f"set_epoch({self._epoch}) differs from the others' {epoch}")
            raise ValueError(f"all consumers read the same epoch, but {reason}")
        if loader._epoch == self._epoch:
            # The served loader hears each call once, since it may count later epochs by itself.
            loader._epoch = None
        loader._counts["epochs"] += 1
        del arrivals[0]
        self._has_begun = True

    def _is_own_beginning(self, arrival: Any) -> bool:
        return _is_marker(arrival, BEGIN) and self._ticket in arrival.value[0]

    def leave(self, reason: str) -> None:
        """Another call finishes what an interrupt has cut short."""
        if self._has_left or os.getpid() != self._pid:
            return
        self._why_left = self._why_left or reason
        if self._subscriber:
            # Closing lets the server run on, so it must know by then that this one has left.
            with suppress(*_SERVER_GONE):
                self._loader._control.send((LEAVE,))
            self._subscriber.close()
        self._to_place.put(None)
        self._stage.close()
        self._arrivals.clear()
        self._taken.clear()
        self._has_left = True

    def __del__(self) -> None:
        if hasattr(self, "_stage"):
            self.leave("it was dropped")


def _is_marker(arrival: Any, tag: str) -> bool:
    return type(arrival) is Tagged and arrival.tag == tag


def _wrap(batch: Any, is_packed: bool, turn: int) -> Any:
    return _Taken(batch, is_packed, turn, is_batch=type(batch) is not Tagged)


def _look_ahead(to_place: SimpleQueue[Any], turn: int) -> Any:
    """The next batch for the stage's thread, or `None` so that it can look whether to stop."""
    with suppress(Empty):
        if (taken := to_place.get(timeout=0.1)) is None:
            raise _native.ClosedError("the epoch is over")
        return taken
    return None
