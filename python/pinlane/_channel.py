"""The two ends of a channel."""

import operator
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Union

from . import _native
from ._exiting import close_at_exit
from ._packing import Arrays, ChannelPacker, Unpacker
from ._streams import stream_handle

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

    from ._awaiting import Waiter

Backing = Literal["auto", "shm", "memfd"]
Device = Union[str, int, "torch.device"]
Route = Literal["shared", "pinned", "staged", "ipc", "mapped"]

PACKER = ChannelPacker()
# How often asyncio looks for the next peer of an end that reconnects.
RECONNECT_SECONDS = 0.05


class End:
    _end: Any
    _recheck_seconds: float | None = None
    _waiter: "Waiter | None" = None

    def close(self) -> None:
        """Close in good order. What was sent still arrives, and what was received stays valid."""
        if self._waiter:
            self._waiter.close(self._end.close)
        else:
            self._end.close()

    def _in_running_loop(self) -> "Waiter":
        # Importing asyncio takes longer than importing all the rest of the package.
        import asyncio

        from ._awaiting import Waiter

        if not self._waiter or self._waiter.loop is not asyncio.get_running_loop():
            self._waiter = Waiter(self._end.fileno, self._recheck_seconds)
        return self._waiter

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SendingEnd(End):
    _end: _native.Sender | _native.Publisher

    def send(self, obj: Any, timeout: float | None = None) -> None:
        """Copy the arrays in `obj` into shared memory, and post it.

        Arrays, `None`, bool, int, float, str and bytes, in lists, tuples and dicts with text keys,
        can be read in any language. Ordered dicts and other keys can be read in Python. Anything
        else is pickled, with its arrays kept apart.

        It waits while a reader is behind; after a `TimeoutError` nothing has been sent.
        """
        self._end.send(obj, timeout, PACKER)

    async def send_async(self, obj: Any, timeout: float | None = None) -> None:
        """As `send`. Keep the arrays unchanged until it returns. If cancelled, it sends nothing."""
        outgoing = _native.Outgoing(obj, PACKER)
        try:
            await self._in_running_loop().repeat(lambda: self._end.try_send(outgoing), timeout)
        finally:
            outgoing.cancel()

    def reserve(
        self, shape: int | Sequence[int], dtype: Any, timeout: float | None = None
    ) -> _native.Reservation:
        """Room for an array in shared memory. Fill its `array`, then send it in any batch.

        The array is torch's for a torch dtype, and otherwise NumPy's. It is sent with no copy,
        unless a view of it is still alive then.
        """
        sizes = [operator.index(it) for it in (shape if isinstance(shape, Sequence) else [shape])]
        if min(sizes, default=0) < 0:
            raise ValueError(f"shape must have no negative size, but is {shape}")
        torch = sys.modules.get("torch")
        if torch and isinstance(dtype, torch.dtype):
            return self._end.reserve(sizes, str(dtype).removeprefix("torch."), True, timeout)
        import numpy

        return self._end.reserve(sizes, str(numpy.dtype(dtype)), False, timeout)

    async def reserve_async(
        self, shape: int | Sequence[int], dtype: Any, timeout: float | None = None
    ) -> _native.Reservation:
        """As `reserve`."""
        return await self._in_running_loop().repeat(lambda: self.reserve(shape, dtype, 0), timeout)


class ReceivingEnd(End):
    _end: _native.Receiver | _native.Subscriber
    _unpacker: Unpacker

    def recv(self, timeout: float | None = None) -> Any:
        """The next batch. Its arrays are views of shared memory, and stay valid while they live.

        Raises `TimeoutError`, `ClosedError` at the end of the stream, and `PeerDiedError` for a
        peer's death. A `Receiver` raises that once for each sender, and stays usable.
        """
        return self._end.recv(timeout, self._unpacker)

    async def recv_async(self, timeout: float | None = None) -> Any:
        """As `recv`. If cancelled, it takes no batch."""
        return await self._in_running_loop().repeat(lambda: self.recv(0), timeout)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while True:
            try:
                yield await self.recv_async()
            except _native.ClosedError:
                return

    def __iter__(self) -> Iterator[Any]:
        """The batches, until the stream ends or this end is closed."""
        while True:
            try:
                yield self.recv()
            except _native.ClosedError:
                return

    def stats(self) -> dict[str, Any]:
        """Counters of batches, routes, memory and waiting."""
        return self._end.stats()

    def fileno(self) -> int:
        """A descriptor for `select`. When it is readable, try `recv(timeout=0)`."""
        return self._end.fileno()


class Sender(SendingEnd):
    """One lane to the receiver of the channel `name`, which has `timeout` seconds to appear.

    With `reconnect`, the receiver's end is no error: a send waits for the next one of that name.
    """

    _end: _native.Sender

    def __init__(self, name: str, *, timeout: float | None = 30, reconnect: bool = False) -> None:
        self._end = _native.Sender(name, timeout, reconnect)
        close_at_exit(self)
        self._recheck_seconds = RECONNECT_SECONDS if reconnect else None

    def replies(
        self,
        *,
        timeout: float | None = 30,
        arrays: Arrays | None = None,
        allow_pickle: bool = False,
    ) -> "Replies":
        """What the channel's `Replier` sends to this lane. Call it before the first request."""
        unpacker = Unpacker(arrays=arrays, allow_pickle=allow_pickle)
        return Replies(_native.Subscriber.of_replies(self._end, timeout), unpacker)


class Replies(ReceivingEnd):
    """The replies to one sender, from `Sender.replies`. Its arrays are yours to change."""

    def __init__(self, end: _native.Subscriber, unpacker: Unpacker) -> None:
        self._end, self._unpacker = end, unpacker


class Receiver(ReceivingEnd):
    """Listens on the channel `name`, for any number of senders.

    Each array arrives as the type that was sent, unless `arrays` names one library for all.
    `allow_pickle` lets a sender run any code here. `in_flight` bounds the batches that a lane may
    be ahead. With `expected_lanes`, the stream ends once that many senders have closed. `device`
    uploads every batch, and `pin_memory` registers the arenas with `pin_device`. `fence_stream`
    promises that only this stream uses the tensors, so that dropped ones wait for no other.

    An unused arena is kept for `idle_timeout` seconds. A sender for which the consumer has left no
    room under a limit gets `MemoryError` after `stall_timeout`. `None` is the library's default.
    """

    _end: _native.Receiver

    def __init__(
        self,
        name: str,
        *,
        arrays: Arrays | None = None,
        allow_pickle: bool = False,
        in_flight: int | None = None,
        expected_lanes: int | None = None,
        memory_limit: int | None = None,
        backing: Backing = "auto",
        idle_timeout: float | None = None,
        stall_timeout: float | None = None,
        pin_memory: bool = False,
        pin_device: Device | None = None,
        device: Device | None = None,
        device_memory_limit: int | None = None,
        route: Route | None = None,
        fence_stream: Any = None,
    ) -> None:
        self._unpacker = Unpacker(arrays=arrays, allow_pickle=allow_pickle)
        options = {
            "in_flight": checked_count("in_flight", in_flight),
            "expected_lanes": checked_count("expected_lanes", expected_lanes),
            "memory_limit": checked_count("memory_limit", memory_limit),
            "backing": backing,
            "idle_timeout": idle_timeout,
            "stall_timeout": stall_timeout,
            "pin_memory": pin_memory or None,
            "pin_device": device_name("pin_device", pin_device),
            "device": device_name("device", device),
            "device_memory_limit": checked_count("device_memory_limit", device_memory_limit),
            "route": route,
        }
        stream = stream_handle(fence_stream)
        self._end = _native.Receiver(name, options)
        close_at_exit(self)
        if stream is not None:
            self._end.set_fence_stream(stream)

    def recv_from(self, timeout: float | None = None) -> tuple[Any, int]:
        """As `recv`, with the number of the lane that the batch came on, for a `Replier`."""
        return self._end.recv_from(timeout, self._unpacker)

    async def recv_from_async(self, timeout: float | None = None) -> tuple[Any, int]:
        """As `recv_from`. If cancelled, it takes no batch."""
        return await self._in_running_loop().repeat(lambda: self.recv_from(0), timeout)


def checked_count(name: str, value: int | None) -> int | None:
    """Refuses what is neither `None` nor a positive integer."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if not 0 < value <= sys.maxsize:
        raise ValueError(f"{name} must be between 1 and {sys.maxsize}, not {value}")
    return int(value)


def device_name(option: str, device: Device | None) -> str | None:
    """The text for a device that is given in any of the ways that torch accepts."""
    if device is None or isinstance(device, str):
        return device
    if type(device) is int:
        return f"cuda:{device}"
    torch = sys.modules.get("torch")
    if not (torch and isinstance(device, torch.device)):
        raise TypeError(f"{option} must be text, a GPU's number or a torch.device, not {device!r}")
    # To torch, a device with no number is the current one.
    is_current = str(device) == "cuda" and torch.cuda.is_initialized()
    return f"cuda:{torch.cuda.current_device()}" if is_current else str(device)
