"""Telling an exception that a signal handler raised from one that the running code raised.

The first can land between any two instructions and says nothing about the batch, so the batch is
tried again. The second takes the batch's place.
"""

import _signal  # type: ignore[import-not-found]
import dis
import functools
import inspect
import os
import traceback
from collections.abc import Iterable
from types import CellType, CodeType, FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
# Every handler seen so far, by `_identity`. A handler may take itself out before it raises.
_handlers: set[object] = set()


def _identity(code: CodeType, free_values: Iterable[object]) -> object:
    """A decorator gives the same code to all functions, so what it wraps counts too."""
    return code, *map(id, filter(callable, free_values))


def _identity_of(handler: Any) -> object:
    if isinstance(handler, functools.partial):
        return _identity_of(handler.func)
    function: Any = handler if inspect.isroutine(handler) else type(handler).__call__
    if not hasattr(function, "__code__"):
        return None
    cells = (it for it in function.__closure__ or () if it != CellType())
    return _identity(function.__code__, (it.cell_contents for it in cells))


def note_handlers() -> None:
    # On Python 3.10, `signal.getsignal` calls the handler's `repr`, which may be slow or fail.
    installed = filter(callable, map(_signal.getsignal, range(1, _signal.NSIG)))
    _handlers.update(map(_identity_of, installed))


def _is_known_handler(frame: FrameType) -> bool:
    code = frame.f_code
    is_noted = _identity(code, map(frame.f_locals.get, code.co_freevars)) in _handlers
    return is_noted and _changes_its_arguments(code)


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

    One that deletes or rebinds that argument is known by its code. Any other is not, since a
    dataset might call it as an ordinary function.
    """
    # Looking costs more than a poll that times out, whose frames are all pinlane's own.
    frames = [it for it in frames if not it.f_code.co_filename.startswith(_PACKAGE)]
    if frames:
        note_handlers()
    return any(_is_given_its_caller(it) or _is_known_handler(it) for it in frames)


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
