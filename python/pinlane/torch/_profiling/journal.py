"""The reports of all of this process's loaders, which outlive the loaders themselves."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing import util
from typing import Any

from torch.utils.data import get_worker_info

from .report import Report

# A program may make a loader for each evaluation. It is the first and the latest that are kept.
_MOST_KEPT, _MOST_PRINTED = 200, 6
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = (_PACKAGE + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen ")

prints_at_exit = False
_entries: dict[object, tuple[Hashable, Callable[[list[Any]], Report]]] = {}
"""For each key, its group, and what makes one report of all the keys in that group."""
_pid: int | None = None


def name_of(loader: Any) -> str:
    return f"{type(loader).__name__} of {type(loader.dataset).__name__}"


def place_of_caller() -> str:
    """The innermost line on the stack that is the program's own, and no library's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not (file.startswith(_LIBRARIES) or f"-packages{os.sep}" in file):
            return f"{file}:{line}"
    return ""


def add(key: object, group: Hashable, report: Callable[[list[Any]], Report]) -> None:
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        _entries.clear()
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        if get_worker_info() is None:
            util.Finalize(None, _print, exitpriority=0)
    _entries.setdefault(key, (group, report))
    if len(_entries) > _MOST_KEPT:
        _entries.pop(list(_entries)[_MOST_KEPT // 2], None)


def note_on_torch(loader: Any, reason: str) -> None:
    """The first reason stands, for all loaders of the same classes."""
    name = name_of(loader)
    add(name, name, lambda _: Report(name, on_torch=reason))


def reports() -> list[Report]:
    """A report on each loader that has run in this process, in the order of their first use.

    Loaders that were first used at one line, with the same settings, have one report together.
    While pinlane is installed, there are also reports on the loaders that stayed on torch.
    """
    entries = dict(_entries) if _pid == os.getpid() else {}
    groups: dict[Hashable, list[Any]] = {}
    for key, (group, _) in entries.items():
        groups.setdefault(group, []).append(key)
    return [entries[keys[0]][1](keys) for keys in groups.values()]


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
