"""Keeping a registered block until the device has finished with the tensor that the user dropped.

torch guards its own pinned memory with events, but knows nothing of an arena. So a block that user
code has seen is reused only after a fence that was recorded after the drop. The queues belong to
the process, because a tensor may outlive its loader, and a destructor may run during a capture.
"""

import os
import threading
import weakref
from typing import Any

import torch

from .. import _native
from .._streams import stream_handle
from ._captures import run_unless_capturing


def weight(tensor: torch.Tensor) -> int:
    """The bytes that a tensor counts for in a backlog. The floor bounds the number of fences."""
    return max(tensor.nbytes, 4096)


class _Token:
    """An attribute of a storage, which tells when the storage is freed."""


class _Hold(weakref.ref[_Token]):
    block: _native.Tensor
    nbytes = 0


class FenceQueue:
    """The blocks that wait for one stream, or for all work if `stream` is `None`.

    A signal handler's exception may end any method at any line. The worst result is a block that
    is fenced twice, since only `_holds` owns a block for certain, and it lets go last.
    """

    def __init__(self, fencer: _native.Fencer, stream: Any) -> None:
        self._fencer, self._stream = fencer, stream
        self._holds: dict[int, _Hold] = {}
        self._dropped: list[_Hold] = []
        self._fenced: list[tuple[_native.Fence, list[_Hold]]] = []

    def guard(self, tensor: torch.Tensor) -> None:
        """Call it before user code sees a tensor that lies in an arena."""
        storage: Any = tensor.untyped_storage()
        if not hasattr(storage, "_pinlane_token"):
            token = _Token()
            # The callback is not Python code, so no signal handler can run in it.
            hold = _Hold(token, self._dropped.append)
            hold.block, hold.nbytes = storage._pinlane_block, weight(tensor)
            self._holds[id(hold)] = hold
            storage._pinlane_token = token

    def obstacle(self, backlog_limit: int) -> str | None:
        """Why no more blocks should be handed out to this thread, if there is a reason."""
        if not self._may_fence_here():
            return "next() is called outside the main thread, and no fence_stream is named"
        for holds in [self._dropped, *(holds for _, holds in self._fenced)]:
            for hold in holds:
                backlog_limit -= hold.nbytes
                if backlog_limit < 0:
                    return "dropped batches wait for device work or for a graph capture to end"
        return None

    def _may_fence_here(self) -> bool:
        # Another library's capture is invisible to torch, and a data thread may run beside it.
        return self._stream is not None or threading.current_thread() is threading.main_thread()

    def _record(self) -> None:
        holds = self._dropped[:]
        self._fenced.append((self._fencer.record(stream_handle(self._stream)), holds))
        del self._dropped[: len(holds)]

    def _advance(self) -> None:
        if self._dropped and self._may_fence_here():
            run_unless_capturing(self._record)
        while self._fenced and self._fenced[0][0].has_passed():
            for hold in self._fenced[0][1]:
                self._holds.pop(id(hold), None)
            del self._fenced[0]


_lock = threading.RLock()
_queues: dict[tuple[str, int | None], FenceQueue] = {}


def queue_for(fencer: _native.Fencer, device: str, stream: Any) -> FenceQueue:
    return _queues.setdefault((device, stream_handle(stream)), FenceQueue(fencer, stream))


def advance() -> None:
    """Fences what was dropped if that is safe now, and releases what has passed. Never waits."""
    with _lock:
        for queue in list(_queues.values()):
            queue._advance()


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
