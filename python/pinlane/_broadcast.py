"""One write for many readers, and replies to one."""

import operator
from typing import Any

from . import _native
from ._channel import (
    PACKER,
    RECONNECT_SECONDS,
    Backing,
    Device,
    End,
    ReceivingEnd,
    Route,
    SendingEnd,
    checked_count,
    device_name,
)
from ._exiting import close_at_exit
from ._packing import Arrays, Unpacker
from ._streams import stream_handle


class Publisher(SendingEnd):
    """Writes each batch once, for all who subscribe to `name`. With no subscriber it is dropped.

    A send waits while a subscriber is `in_flight` batches behind, unless that one wants only the
    latest. `keep_latest` keeps the newest batch for such subscribers who join later.
    """

    _end: _native.Publisher
    # Its descriptor reports subscribers and room, but not memory.
    _recheck_seconds = 0.01

    def __init__(
        self,
        name: str,
        *,
        in_flight: int | None = None,
        memory_limit: int | None = None,
        backing: Backing = "auto",
        keep_latest: bool = True,
    ) -> None:
        self._end = _native.Publisher(name, *_limits(in_flight, memory_limit), backing, keep_latest)
        close_at_exit(self)

    def forward(self, obj: Any, timeout: float | None = None) -> None:
        """As `send`, but arrays that came from a `Receiver` or a loader are not copied.

        Subscribers read the very memory that you hold, so do not write to those arrays afterwards.
        """
        self._end.forward(obj, timeout, PACKER)

    async def forward_async(self, obj: Any, timeout: float | None = None) -> None:
        """As `forward`. If cancelled, it sends nothing."""
        await self._in_running_loop().repeat(lambda: self.forward(obj, 0), timeout)

    @property
    def subscribers(self) -> int:
        """How many are subscribed now."""
        return self._end.subscribers()

    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> None:
        """Waits until at least `count` are subscribed."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be at least 0, not {count}")
        self._end.wait_for_subscribers(count, timeout)

    async def wait_for_subscribers_async(self, count: int, timeout: float | None = None) -> None:
        """As `wait_for_subscribers`."""
        await self._in_running_loop().repeat(lambda: self.wait_for_subscribers(count, 0), timeout)

    def stats(self) -> dict[str, Any]:
        """Counters of batches and memory."""
        return self._end.stats()


class Subscriber(ReceivingEnd):
    """Reads what the publisher of `name` sends from now on. It has `timeout` seconds to appear.

    With `latest`, each `recv` gives the newest batch and skips older ones. With `reconnect`, the
    publisher's end is no error: `recv` waits for the next publisher of that name.

    NumPy arrays are read-only views of the publisher's memory. torch has no read-only tensor, so
    its tensors are private copies, unless `read_only=True` promises that you will not write to
    them. Pass `arrays="torch"` to get such copies of NumPy arrays too: a write through
    `torch.from_numpy` of a view crashes. The other options are those of a `Receiver`.
    """

    _end: _native.Subscriber

    def __init__(
        self,
        name: str,
        *,
        latest: bool = False,
        timeout: float | None = 30,
        reconnect: bool = False,
        arrays: Arrays | None = None,
        read_only: bool = False,
        allow_pickle: bool = False,
        pin_memory: bool = False,
        pin_device: Device | None = None,
        device: Device | None = None,
        device_memory_limit: int | None = None,
        route: Route | None = None,
        fence_stream: Any = None,
    ) -> None:
        self._unpacker = Unpacker(arrays=arrays, allow_pickle=allow_pickle)
        is_pinned = device is None and (pin_memory or route == "pinned")
        if (is_pinned or route == "mapped") and not (read_only or arrays in ("numpy", "pinlane")):
            option = "pin_memory=True" if is_pinned and pin_memory else f"route={route!r}"
            raise ValueError(
                f"{option} pins the pages that all subscribers share, which torch's tensors may "
                "view only with read_only=True: pass that, or arrays='numpy', or device= alone"
            )
        delivery = {
            "pin_memory": pin_memory or None,
            "pin_device": device_name("pin_device", pin_device),
            "device": device_name("device", device),
            "device_memory_limit": checked_count("device_memory_limit", device_memory_limit),
            "route": route,
        }
        stream = stream_handle(fence_stream)
        self._end = _native.Subscriber(name, timeout, latest, reconnect, read_only, delivery)
        self._recheck_seconds = RECONNECT_SECONDS if reconnect else None
        if stream is not None:
            self._end.set_fence_stream(stream)


class Replier(End):
    """Replies to the senders of the channel `name`. Make it beside that channel's `Receiver`.

    A send waits while its sender has `in_flight` replies that it has not taken.
    """

    _end: _native.Replier

    def __init__(
        self,
        name: str,
        *,
        in_flight: int | None = None,
        memory_limit: int | None = None,
        backing: Backing = "auto",
    ) -> None:
        self._end = _native.Replier(name, *_limits(in_flight, memory_limit), backing)
        close_at_exit(self)

    def send(self, lane: int, obj: Any, timeout: float | None = None) -> None:
        """Sends `obj` to the lane that `Receiver.recv_from` named.

        Raises `ClosedError` if that sender has gone, or has not called `replies()`.
        """
        self._end.send(lane, _native.Outgoing(obj, PACKER), timeout)

    async def send_async(self, lane: int, obj: Any, timeout: float | None = None) -> None:
        """As `send`. Keep the arrays unchanged until it returns. If cancelled, it sends nothing."""
        from ._awaiting import Waiter

        outgoing = _native.Outgoing(obj, PACKER)
        try:
            # A waiter for each call, since a lane that is behind must not hold up the others.
            await Waiter(None).repeat(lambda: self._end.send(lane, outgoing, 0), timeout)
        finally:
            outgoing.cancel()


def _limits(in_flight: int | None, memory_limit: int | None) -> tuple[int | None, int | None]:
    return checked_count("in_flight", in_flight), checked_count("memory_limit", memory_limit)
