"""Telling an exception that a signal handler raised from one that the running code raised.

The first can land between any two instructions and says nothing about the batch, so the batch is
tried again. The second takes the batch's place.
"""

import functools
import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any


def _code_of(handler: Any) -> CodeType | None:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


def _is_handler(frame: FrameType) -> bool:
    """A signal handler is the one kind of function that is given its caller's frame.

    The caller is `f_back`, and not the traceback's previous entry, which may be one of Cython's.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    if any(name not in values for name in (*names, rest) if name):
        # It has deleted arguments that it does not use, as some style guides ask.
        installed = map(signal.getsignal, signal.valid_signals())
        return any(_code_of(it) is frame.f_code for it in installed)
    extra = values[rest] if rest else None
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(it is frame.f_back for it in arguments)


def _callees(error: BaseException) -> list[FrameType]:
    """The frames below the function that has caught it, outermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Python 3.10 lists a frame twice if its trace function raises, as a debugger's may.
    return [frame for frame in frames if frame is not frames[0]]


def is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or any(map(_is_handler, _callees(error)))


def came_from_callee(error: BaseException) -> bool:
    """False for an interrupt that landed in the very function that has caught it."""
    callees = _callees(error)
    return not _is_handler(callees[0]) if callees else not isinstance(error, KeyboardInterrupt)


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except that an interrupt passes."""
    try:
        yield
    except kinds as error:
        if is_interrupt(error):
            raise
