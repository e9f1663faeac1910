"""The reports of all of this process's loaders, which outlive the loaders themselves."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from typing import Any

from torch.utils.data import get_worker_info

from .report import Report

# A program may make a loader for each evaluation. It is the first and the latest that are kept.
_MOST_KEPT, _MOST_PRINTED = 200, 6

prints_at_exit = False
_entries: dict[object, Callable[[], Report]] = {}
_pid: int | None = None


def name_of(loader: Any) -> str:
    return f"{type(loader).__name__} of {type(loader.dataset).__name__}"


def add(key: object, report: Callable[[], Report]) -> None:
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        _entries.clear()
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        if get_worker_info() is None:
            util.Finalize(None, _print, exitpriority=0)
    _entries.setdefault(key, report)
    if len(_entries) > _MOST_KEPT:
        _entries.pop(list(_entries)[_MOST_KEPT // 2], None)


def note_on_torch(loader: Any, reason: str) -> None:
    """The first reason stands, for all loaders of the same classes."""
    name = name_of(loader)
    add(name, lambda: Report(name, on_torch=reason))


def reports() -> list[Report]:
    """A report on each loader that has run in this process, in the order of their first use.

    While pinlane is installed, that includes the loaders that stayed on torch.
    """
    return [report() for report in list(_entries.values())] if _pid == os.getpid() else []


def _print() -> None:
    if not prints_at_exit:
        return
    ranked = sorted(reports(), key=lambda it: (not it.on_torch, -it.wait_seconds))
    shown = _MOST_PRINTED + sum(bool(it.on_torch) for it in ranked)
    parts = [str(report) for report in ranked[:shown]]
    if len(ranked) > shown:
        parts.append(f"{len(ranked) - shown} more loaders waited less")
    prefix = f"pinlane, rank {os.environ['RANK']}" if "RANK" in os.environ else "pinlane"
    # One write, so that the reports of several ranks do not mix. The stream may be closed or None.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"{prefix}: {part}\n" for part in parts))
        sys.stderr.flush()
