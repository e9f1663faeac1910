"""A worker's heap, tuned to keep the memory that one batch frees for the next.

glibc gives large blocks back to the kernel at once, and faulting them in again costs more than
filling them.
"""

import ctypes
import os
import time
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KEPT_BYTES = 256 << 20
_TRIM_SECONDS = 10


class Heap:
    """Does nothing under another allocator, or where the user has tuned this one."""

    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None
        self._trim_at = time.monotonic() + _TRIM_SECONDS
        is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
            name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "MALLOC_TOP")) for name in os.environ
        )
        with suppress(OSError, TypeError):
            libc = ctypes.CDLL(None)
            if not is_tuned and hasattr(libc, "gnu_get_libc_version"):
                libc.mallopt(_M_MMAP_MAX, 0)
                libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
                self._libc = libc

    def tend(self) -> None:
        """Now and then gives back the holes, which the threshold does not cover."""
        if self._libc is not None and time.monotonic() > self._trim_at:
            self._libc.malloc_trim(ctypes.c_size_t(_KEPT_BYTES))
            self._trim_at = time.monotonic() + _TRIM_SECONDS
