"""Placing the batches of one epoch, on a thread that runs ahead of the consumer."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from .. import _native
from .._packing import unpack
from ._transfer import Transfer, Uploads

if TYPE_CHECKING:
    from ._placement import Placement

# How many batches are placed beyond the one that the consumer last asked for.
_AHEAD = 2
# Marks a batch that the thread failed to place. The consumer tries again, and meets the error
# unless it has passed, as a shortage of device memory in the middle of a step does.
_FAILED = object()

_LookAhead = Callable[[int], "_native.Taken | None"]


class Stage:
    """Without `look_ahead` there is no thread, and `place` does all the work.

    The two threads wake each other through simple queues, whose calls an exception from a signal
    handler cannot leave half done. A wake-up carries nothing: the woken side looks for itself.
    """

    def __init__(self, placement: "Placement", look_ahead: _LookAhead | None) -> None:
        self._placement = placement
        self._asked = -1
        self._is_running = look_ahead is not None
        self._progress: SimpleQueue[None] = SimpleQueue()
        self._demand: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        if look_ahead:
            self._thread = threading.Thread(
                target=self._run, args=(look_ahead,), name="pinlane-stage", daemon=True
            )
            _threaded.add(self)
            self._thread.start()

    def place(self, taken: "_native.Taken") -> Any:
        """The batch for user code. This can be repeated until the batch is delivered."""
        if self._thread:
            self._asked = taken.turn
            self._demand.put(None)
            _await(lambda: taken.placed is not None or not self._is_running, self._progress)
        elif not self._placement.is_needed_for(taken):
            return unpack(taken.batch) if taken.is_packed else taken.batch
        if not isinstance(taken.placed, Transfer):
            self._start(taken)
        return self._placement.hand_over(taken.placed)

    def close(self) -> None:
        """Makes no call to a device, so any thread may run it at any time."""
        self._is_running = False
        self._demand.put(None)
        self._progress.put(None)
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def _start(self, taken: "_native.Taken") -> Uploads:
        transfer = self._placement.start(taken)
        taken.placed = transfer
        taken.batch = None
        return transfer.uploads

    def _run(self, look_ahead: _LookAhead) -> None:
        try:
            # Whatever fails here fails again in `next()`, which can raise it.
            with suppress(Exception):
                self._placement.prepare_thread()
                self._run_ahead(look_ahead)
        finally:
            self._is_running = False
            self._progress.put(None)

    def _run_ahead(self, look_ahead: _LookAhead) -> None:
        # Uploads that may never be delivered. Their sources must outlast them all the same.
        recent: deque[Uploads] = deque(maxlen=_AHEAD + 1)
        turn = 0
        try:
            while self._is_running:
                if taken := look_ahead(turn):
                    turn = taken.turn + 1
                    if taken.is_batch:
                        self._start_when_due(taken, recent)
                    del taken
        finally:
            for uploads in recent:
                uploads.wait()

    def _start_when_due(self, taken: "_native.Taken", recent: deque[Uploads]) -> None:
        _await(lambda: taken.turn <= self._asked + _AHEAD or not self._is_running, self._demand)
        if self._is_running:
            try:
                recent.append(self._start(taken))
            except Exception:
                taken.placed = _FAILED
            self._progress.put(None)


def _await(condition: Callable[[], bool], wake_ups: SimpleQueue[None]) -> None:
    while not wake_ups.empty() or not condition():
        wake_ups.get()


_threaded: weakref.WeakSet[Stage] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends aborts the process."""
    for stage in list(_threaded):
        stage.close()
