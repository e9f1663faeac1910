"""Knowing whether torch is capturing a graph on any thread.

A fence over a whole context invalidates every capture in it, and the driver cannot be asked
whether there is one. torch's own hooks run too late, so the methods that start and end a capture
are wrapped when this module is imported.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

_lock = threading.RLock()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


def run_unless_capturing(action: Callable[[], None]) -> bool:
    """Runs `action` while no capture can begin. Returns false instead if one is under way."""
    with _lock:
        if _capturing or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return False
        action()
        return True


def watch(graph_class: Any) -> None:
    graph_class.capture_begin = _beginning(graph_class.capture_begin)
    # Newer torch can also end a capture in two steps, without `capture_end`.
    for name in ("capture_end", "capture_end_pre"):
        if stock := getattr(graph_class, name, None):
            setattr(graph_class, name, _ending(stock))


def _beginning(stock_begin: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock_begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            _capturing.add(self)
        try:
            return stock_begin(self, *args, **kwargs)
        except Exception:
            _capturing.discard(self)
            raise

    return capture_begin


def _ending(stock_end: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock_end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock_end(self, *args, **kwargs)
        finally:
            _capturing.discard(self)

    return capture_end


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()


watch(torch.cuda.CUDAGraph)
if hasattr(torch, "accelerator") and hasattr(torch.accelerator, "Graph"):
    watch(torch.accelerator.Graph)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
