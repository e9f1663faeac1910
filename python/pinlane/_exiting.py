"""Closing ends when a process that `multiprocessing` has forked comes to its end.

Any other process drops its objects as it exits, which closes them. A forked one calls `os._exit`,
and its peers would take that for a death.
"""

import multiprocessing
import os
import sys
import threading
import weakref
from typing import Any

# After the process's own finalizers have run, and its children have been joined.
_PRIORITY = -1000

# The ends that this process has made.
_ends: "weakref.WeakSet[Any]" = weakref.WeakSet()
_pid: int | None = None


def close_at_exit(end: Any) -> None:
    global _pid
    # Every child of `multiprocessing` has this module already.
    util = sys.modules.get("multiprocessing.util")
    if util and _pid != os.getpid():
        if _pid is None:
            # A fork server's child drops the finalizers that importing the main module has added.
            util.register_after_fork(_ends, _register)
        _pid = os.getpid()
        _ends.clear()
        _register()
    _ends.add(end)


def _register(_: object = None) -> None:
    if _pid == os.getpid():
        sys.modules["multiprocessing.util"].Finalize(None, _finish, exitpriority=_PRIORITY)


def _finish() -> None:
    if not multiprocessing.parent_process() or multiprocessing.get_start_method(True) == "spawn":
        return
    if _other_threads():
        # Some versions of Python run finalizers before they wait for threads, which may yet send.
        threading.Thread(target=_close_all, daemon=False).start()
    else:
        _close_all()


def _close_all() -> None:
    while threads := _other_threads():
        threads[0].join()
    for end in list(_ends):
        end._end.close()


def _other_threads() -> list[threading.Thread]:
    """Those that the exit waits for."""
    own = threading.main_thread(), threading.current_thread()
    return [it for it in threading.enumerate() if it.is_alive() and not (it.daemon or it in own)]
