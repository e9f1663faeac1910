"""Telling an exception that a signal handler raised from one that the running code raised.

The first can land between any two instructions and says nothing about the batch, so the batch is
tried again. The second takes the batch's place.
"""

import inspect
from types import TracebackType


def _calls_handler(caller: TracebackType) -> bool:
    """A signal handler is the one kind of function that is given its caller's frame."""
    if caller.tb_next is None:
        return False
    names, rest, _, values = inspect.getargvalues(caller.tb_next.tb_frame)
    extra = values.get(rest) if rest else None
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return any(it is caller.tb_frame for it in arguments)


def is_interrupt(error: BaseException) -> bool:
    level = error.__traceback__
    while level is not None and not _calls_handler(level):
        level = level.tb_next
    return level is not None or not isinstance(error, Exception)


def came_from_callee(error: BaseException) -> bool:
    """False for an interrupt that landed in the very function that has caught it."""
    level = error.__traceback__
    if level and level.tb_next and level.tb_next.tb_frame is level.tb_frame:
        # Python 3.10 lists a frame twice if its trace function raises, as a debugger's may.
        level = level.tb_next
    if level is None or level.tb_next is None:
        return not isinstance(error, KeyboardInterrupt)
    return not _calls_handler(level)
