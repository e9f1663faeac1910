"""What the consumer shares with the workers of one iterator: their figures, and their stacks."""

import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress
from multiprocessing import Pipe, heap
from typing import Any

from ..._interrupts import ignoring
from . import machine
from .recorder import SLOT_BYTES, Recorder

# Its default action is to do nothing, so it cannot harm a worker that is still starting.
_STACK_SIGNAL = getattr(signal, "SIGURG", None)
_STACK_SECONDS = 2.0
# Below this frame a worker's stack is only that of `multiprocessing`, or of the parent at the fork.
_OUTERMOST_FRAME = re.compile(rb'_worker\.py", line \d+ in run\n')


class Board:
    """It reaches a worker as an argument of its process."""

    def __init__(self, workers: int, is_forked: bool, shows_stacks: bool) -> None:
        self.is_forked, self._opened = is_forked, time.monotonic()
        self._memory: heap.Arena | bytearray = bytearray(workers * SLOT_BYTES)
        # With nowhere to put a shared file, the workers' figures stay with them.
        with ignoring(OSError):
            # A `RawArray` would share its file with the dataset's own `Value`s. The dataset is
            # pickled apart, and a spawned process cannot be given one descriptor twice.
            shared = heap.Arena(len(self._memory))
            # Writing takes the pages while there is room for them.
            shared.buffer[:] = self._memory
            self._memory = shared
        self._stacks = Pipe(duplex=False) if shows_stacks and _STACK_SIGNAL else None

    @property
    def slots(self) -> Any:
        return getattr(self._memory, "buffer", self._memory)

    def join(self, worker: int, is_thread: bool) -> Recorder:
        """In a worker, before it has the dataset."""
        memory = None
        if not is_thread:
            memory = 0 if self.is_forked else machine.private_bytes()
            if self._stacks and _STACK_SIGNAL:
                # This handler needs no interpreter lock, so it also works inside a native call.
                faulthandler.register(_STACK_SIGNAL, self._stacks[1].fileno())
        return Recorder(slots_of(self.slots)[worker], memory)

    def age(self) -> float:
        return time.monotonic() - self._opened

    def stacks(self, processes: dict[int, Any]) -> str:
        """In the consumer: where these workers are now, as an addition to a message."""
        deadline = time.monotonic() + _STACK_SECONDS
        stacks = {worker: self._stack_of(it, deadline) for worker, it in processes.items()}
        return "".join(f"\nWorker {it} is at:\n{stack}" for it, stack in stacks.items() if stack)

    def _stack_of(self, process: Any, deadline: float) -> str:
        if isinstance(process, threading.Thread):
            frame = sys._current_frames().get(process.ident or 0)
            return "".join(traceback.format_stack(frame)) if frame else ""
        if not (self._stacks and _STACK_SIGNAL and process.is_alive()):
            return ""
        reader, text = self._stacks[0], b""
        while reader.poll():
            os.read(reader.fileno(), 1 << 16)
        with suppress(ProcessLookupError):
            os.kill(process.pid, _STACK_SIGNAL)
        while not (end := _OUTERMOST_FRAME.search(text)):
            if not reader.poll(max(deadline - time.monotonic(), 0)):
                break
            text += os.read(reader.fileno(), 1 << 16)
        return text[: end.end() if end else None].decode(errors="replace")


class BoardView:
    """Reads a board's figures, also after the board and its descriptors have gone."""

    def __init__(self, board: Board) -> None:
        self.slots, self.is_forked, self.is_final = board.slots, board.is_forked, False
        weakref.finalize(board, self._keep_copy).atexit = False

    def _keep_copy(self) -> None:
        self.slots, self.is_final = bytes(self.slots), True


def slots_of(memory: Any) -> list[memoryview]:
    view = memoryview(memory).cast("B")
    return [view[at : at + SLOT_BYTES] for at in range(0, len(view), SLOT_BYTES)]
