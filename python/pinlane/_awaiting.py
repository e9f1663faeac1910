"""Waiting for one end of a channel in asyncio."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")

# asyncio cannot wait on a Windows handle, so there it looks again after this long.
_POLL_SECONDS = 0.001
# The descriptor of an end whose peer has gone stays readable until the next peer comes.
_FALSE_ALARMS, _PAUSE_SECONDS = 2, 0.002
# A blocking call on the same sender takes over its descriptor, so no wait relies on that alone.
_SLICE_SECONDS = 0.25


class Waiter:
    """Lets the tasks of one event loop use one end in turn.

    `fileno` gives the end's descriptor; without one the waits poll. For a descriptor that does not
    report everything, or that changes, an attempt is also repeated every `recheck` seconds.
    """

    def __init__(self, fileno: Callable[[], int] | None, recheck: float | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self._fileno, self._recheck = fileno, recheck
        self._descriptor = fileno() if fileno else -1
        # A descriptor has one reader in a loop, and a sender's reports one pending call.
        self._turn = asyncio.Lock()
        self._woken: asyncio.Future[None] | None = None

    async def repeat(self, attempt: Callable[[], _Result], timeout: float | None) -> _Result:
        """Calls `attempt`, which must not wait, until it raises no `TimeoutError`.

        Nothing is awaited after it has succeeded, so a cancelled task has done nothing.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout}")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        await self._take_turn(deadline)
        failures = 0
        try:
            while True:
                try:
                    return attempt()
                except TimeoutError:
                    if time.monotonic() >= deadline:
                        raise
                failures += 1
                if self._recheck and failures > _FALSE_ALARMS:
                    await asyncio.sleep(_PAUSE_SECONDS)
                await self._until_readable(deadline)
        finally:
            self._turn.release()

    async def _take_turn(self, deadline: float) -> None:
        if not self._turn.locked() or deadline == float("inf"):
            await self._turn.acquire()
            return
        try:
            await asyncio.wait_for(self._turn.acquire(), deadline - time.monotonic())
        except asyncio.TimeoutError:  # noqa: UP041, RUF100 - not the built-in one before 3.11
            raise TimeoutError("an earlier task was still waiting on this channel") from None

    async def _until_readable(self, deadline: float) -> None:
        if sys.platform == "win32" or not self._fileno:
            await asyncio.sleep(_POLL_SECONDS)
            return
        if self._recheck:
            self._descriptor = self._fileno()
            deadline = min(deadline, time.monotonic() + self._recheck)
        self._woken = woken = self.loop.create_future()
        self.loop.add_reader(self._descriptor, self._wake)
        timer = self.loop.call_later(min(deadline - time.monotonic(), _SLICE_SECONDS), self._wake)
        try:
            await woken
        finally:
            self._wake()
            timer.cancel()

    def _wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken:
            self.loop.remove_reader(self._descriptor)
            if not woken.done():
                woken.set_result(None)

    def close(self, close_end: Callable[[], None]) -> None:
        """Closes the end from any thread, and wakes the task that waits on it."""
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                # The loop lets go of the descriptor before its number can be used again.
                self._wake()
        close_end()
        with suppress(RuntimeError):  # The loop may be closed.
            self.loop.call_soon_threadsafe(self._wake)
