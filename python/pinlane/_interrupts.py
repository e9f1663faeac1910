"""Telling an exception that a signal handler raised from one that the running code raised.

The first can land between any two instructions and says nothing about the batch, so the batch is
tried again. The second takes the batch's place.
"""

import dis
import functools
import inspect
import os
import signal
import traceback
from types import CodeType, FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
# The code of every handler seen so far. A handler may take itself out before it raises.
_handlers: set[CodeType] = set()


def _code_of(handler: Any) -> CodeType | None:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


def note_handlers() -> None:
    installed = filter(callable, map(signal.getsignal, range(1, signal.NSIG)))
    _handlers.update(filter(None, map(_code_of, installed)))


def _is_given_its_caller(frame: FrameType) -> bool:
    """The caller is `f_back`, and not the traceback's previous entry, which may be Cython's."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest) if rest else None
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(it is frame.f_back for it in arguments)


def _changes_its_arguments(code: CodeType) -> bool:
    names, rest, _ = inspect.getargs(code)
    changes = [it for it in dis.get_instructions(code) if it.opname.startswith(("STORE", "DELETE"))]
    # From Python 3.13 on, one instruction may name two variables.
    targets = [it.argval if isinstance(it.argval, tuple) else (it.argval,) for it in changes]
    return any(name in it for it in targets for name in (*names, rest) if name)


def _has_handler(frames: list[FrameType]) -> bool:
    """A signal handler is the one kind of function that is given its caller's frame.

    One that deletes or rebinds that argument is known by its code. Other code proves nothing: it
    may be a decorator's, which the dataset's functions share.
    """
    # Looking costs more than a poll that times out, whose frames are all pinlane's own.
    frames = [it for it in frames if not it.f_code.co_filename.startswith(_PACKAGE)]
    if frames:
        note_handlers()
    known = _handlers.intersection(it.f_code for it in frames)
    return any(map(_is_given_its_caller, frames)) or any(map(_changes_its_arguments, known))


def _callees(error: BaseException) -> list[FrameType]:
    """The frames below the function that has caught it, outermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Python 3.10 lists a frame twice if its trace function raises, as a debugger's may.
    return [frame for frame in frames if frame is not frames[0]]


def is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or _has_handler(_callees(error))


def came_from_callee(error: BaseException) -> bool:
    """False for an interrupt that landed in the very function that has caught it."""
    callees = _callees(error)
    return not _has_handler(callees[:1]) if callees else not isinstance(error, KeyboardInterrupt)


class ignoring:
    """`contextlib.suppress`, except that an interrupt passes.

    A generator would tie the exception to its frames on Python 3.12, and so keep their batches.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_interrupt(error)
