"""A worker's heap, tuned to keep the memory that one batch frees for the next.

glibc gives large blocks back to the kernel at once, and faulting them in again costs more than
filling them. But kept memory has to be cleared for `calloc`, where fresh pages cost nothing until
they are touched, so keeping it slows a dataset that crops from a large `numpy.zeros`. Hence:

- The heap is tuned only if the first batches fault many pages in.
- It stays tuned only while that saves CPU time.
- Blocks above glibc's largest threshold come from the heap only inside `collate_fn`.
- An idle worker gives back what it kept.
"""

import ctypes
import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The parameters of `mallopt`, and the values that glibc's own adjustment ends at.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = 64 << 20, 32 << 20, 65536
_KEPT_BYTES = 256 << 20

# The start of the epoch and the first batch are not typical. The next ones are measured untuned.
_SKIPPED, _MEASURED = 2, 3
_FAULTS_WORTH_SAVING = 64
# The CPU time that tuning may lose before it is undone, in untuned batches: at first, and at most.
_FIRST_CREDIT, _MOST_CREDIT = 2, 16
_IDLE_SECONDS = 1.0


def _glibc() -> ctypes.CDLL | None:
    """`None` under another C library, or where the user has tuned this one."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "MALLOC_TOP")) for name in os.environ
    )
    with suppress(OSError, TypeError):
        libc = ctypes.CDLL(None)
        if not is_tuned and hasattr(libc, "gnu_get_libc_version"):
            return libc
    return None


def _usage() -> tuple[float, int]:
    """This thread's CPU seconds, and the process's page faults."""
    import resource  # Windows has none.

    return time.thread_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Heap:
    """Call `tend` after each piece of work, until it returns `False`."""

    def __init__(self) -> None:
        self._libc = _glibc()
        self._untuned: list[tuple[float, int]] = []
        self._is_tuned = False
        self._batch_seconds = self._credit = self._last_seconds = 0.0

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        """Calls `collate_fn`. Its large blocks are the batch, which is filled, so they are kept."""
        if not (self._libc and self._is_tuned):
            return collate_fn(samples)
        self._libc.mallopt(_M_MMAP_MAX, 0)
        try:
            return collate_fn(samples)
        finally:
            self._libc.mallopt(_M_MMAP_MAX, _MMAP_MAX)

    def tend(self) -> bool:
        if self._libc and self._is_tuned:
            self._check_gain(self._libc)
        elif self._libc:
            self._untuned.append(_usage())
            if len(self._untuned) == _SKIPPED + _MEASURED:
                self._decide(self._libc)
        return self._libc is not None

    def _decide(self, libc: ctypes.CDLL) -> None:
        pairs = list(zip(self._untuned[_SKIPPED - 1 :], self._untuned[_SKIPPED:], strict=False))
        if statistics.median(new[1] - old[1] for old, new in pairs) < _FAULTS_WORTH_SAVING:
            self._libc = None
            return
        self._batch_seconds = statistics.median(new[0] - old[0] for old, new in pairs)
        self._credit = _FIRST_CREDIT * self._batch_seconds
        self._is_tuned = True
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        threading.Thread(target=self._trim_when_idle, args=(libc,), daemon=True).start()
        self._last_seconds = time.thread_time()

    def _check_gain(self, libc: ctypes.CDLL) -> None:
        now = time.thread_time()
        saved = self._batch_seconds - (now - self._last_seconds)
        self._credit = min(self._credit + saved, _MOST_CREDIT * self._batch_seconds)
        self._last_seconds = now
        if self._credit < 0:
            self._libc, self._is_tuned = None, False
            libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)
            libc.malloc_trim(ctypes.c_size_t(0))

    def _trim_when_idle(self, libc: ctypes.CDLL) -> None:
        """Trims once after each batch that no other follows within `_IDLE_SECONDS`."""
        trimmed_after = None
        while self._is_tuned:
            before = self._last_seconds
            time.sleep(_IDLE_SECONDS)
            if trimmed_after != before == self._last_seconds:
                trimmed_after = before
                libc.malloc_trim(ctypes.c_size_t(0))
