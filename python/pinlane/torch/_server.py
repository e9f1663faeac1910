"""Running one loader for several processes.

Batches go out through a publisher. Between them go markers, each a `Tagged`, which no batch is
unless it is packed. Consumers talk to the server on a channel of their own.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from .. import _native
from .._broadcast import Publisher, Replier
from .._channel import Receiver, checked_count
from .._interrupts import ignoring, is_interrupt
from .._packing import Packer
from .._values import Tagged
from ._errors import report_error
from ._loader import DataLoader

# From a consumer: (HELLO,), to which the reply is the length; (READY, ticket, epoch); (LEAVE,).
HELLO, READY, LEAVE = "hello", "ready", "leave"
# Markers. BEGIN has the tickets of those who take part, the epoch and the length.
BEGIN, FAILURE, END = "begin", "failure", "end"

# A consumer sends at most three messages that the server need not wait for.
_MESSAGES_IN_FLIGHT = 8
_BATCH_PACKER = Packer(exact=True, repeatable=True)


def control_name(name: str) -> str:
    return f"{name}.consumers"


def serve(loader: Iterable[Any], name: str, consumers: int = 1) -> None:
    """Runs `loader` for every `SharedLoader(name)`, for as many epochs as they read.

    It starts when `consumers` of them have joined, and returns when the last has left. An epoch
    starts when all ask for it, and goes at the pace of the slowest.
    """
    if not isinstance(loader, Iterable):
        raise TypeError(f"loader must be iterable, but is {type(loader).__name__}")
    expected = checked_count("consumers", consumers) or 1
    with (
        Publisher(name, keep_latest=False) as publisher,
        Replier(control_name(name)) as replier,
        Receiver(control_name(name), in_flight=_MESSAGES_IN_FLIGHT) as control,
    ):
        group = _Consumers(control, replier, loader)
        is_first = True
        while group.await_epoch(expected):
            _run_epoch(loader, publisher, group, is_first)
            is_first = False


class _Consumers:
    """Who has joined, who waits for an epoch, and who reads the current one. Each is a lane."""

    def __init__(self, control: Receiver, replier: Replier, loader: Any) -> None:
        self._control, self._replier, self._loader = control, replier, loader
        self._joined = 0
        self._members: set[int] = set()
        self._waiting: dict[int, tuple[int, int | None]] = {}
        self._reading: set[int] = set()
        self._last_ticket: dict[int, int] = {}

    def await_epoch(self, expected: int) -> bool:
        """Waits until all want an epoch, and says whether anyone is left."""
        while self._joined < expected or len(self._waiting) < len(self._members):
            self._handle(timeout=None)
        return bool(self._members)

    def begin_epoch(self) -> tuple[list[int], int | None]:
        """The tickets of those who wait, and the epoch that the first of them to join has set."""
        requests = [request for _, request in sorted(self._waiting.items())]
        self._reading, self._waiting = set(self._waiting), {}
        epoch = next((epoch for _, epoch in requests if epoch is not None), None)
        return [ticket for ticket, _ in requests], epoch

    def are_reading(self) -> bool:
        with ignoring(TimeoutError):
            while True:
                self._handle(timeout=0)
        return bool(self._reading)

    def _handle(self, timeout: float | None) -> None:
        lane, message = self._control._end.next_event(timeout, self._control._unpacker)
        if message and message[0] == READY:
            # A consumer that was interrupted as it asked, asks again.
            if self._last_ticket.get(lane) == message[1]:
                return
            self._last_ticket[lane] = message[1]
        self._reading.discard(lane)
        self._waiting.pop(lane, None)
        if message is None:
            self._members.discard(lane)
            self._last_ticket.pop(lane, None)
        elif message[0] == READY:
            self._waiting[lane] = message[1:]
        elif message[0] == HELLO:
            self._joined += 1
            self._members.add(lane)
            with suppress(_native.ClosedError, _native.PeerDiedError):
                self._replier.send(lane, _length(self._loader))


def _run_epoch(loader: Any, publisher: Publisher, group: _Consumers, is_first: bool) -> None:
    tickets, epoch = group.begin_epoch()
    if epoch is not None:
        _set_epoch(loader, epoch)
    publisher.send(Tagged(BEGIN, (tickets, epoch, _length(loader))))
    # Another iterable might write to a batch again after it has yielded it.
    is_ours = type(loader).__iter__ is DataLoader.__iter__
    send = publisher._end.forward if is_ours else publisher._end.send
    batches: Iterator[Any] | None = None
    may_be_empty = is_first
    while group.are_reading():
        try:
            batches = iter(loader) if batches is None else batches
            send(next(batches), None, _BATCH_PACKER)
            may_be_empty = True
        except StopIteration:
            # An iterator that starts afresh in its `__iter__` does not come here.
            if batches is loader and not may_be_empty:
                publisher.send(Tagged(FAILURE, report_error(_used_up(loader), None)))
            break
        except Exception as error:
            if is_interrupt(error):
                raise
            publisher.send(Tagged(FAILURE, report_error(error, None)))
            if batches is None:
                break
    publisher.send(Tagged(END, None))


def _used_up(loader: Any) -> Exception:
    return RuntimeError(
        f"serve() was given a {type(loader).__name__}, which an earlier epoch has used up: serve "
        "a loader, or an object whose __iter__ starts afresh"
    )


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tells the loader if it can be told, and otherwise its samplers and its dataset."""
    parts = [loader]
    if not hasattr(loader, "set_epoch"):
        parts = [getattr(loader, it, None) for it in ("sampler", "batch_sampler", "dataset")]
        parts.append(getattr(parts[1], "sampler", None))
    for part in {id(it): it for it in parts if hasattr(it, "set_epoch")}.values():
        part.set_epoch(epoch)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
