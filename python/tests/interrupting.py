"""Raising an exception at a chosen line of the loader's code, as a signal handler might."""

import gc
import os
import sys
import weakref
from pathlib import Path

from torch.utils.data import sampler
from torch.utils.data._utils import fetch

import pinlane

# torch's own samplers and fetchers are part of the loader, as far as its user is concerned.
LOADERS_CODE = (str(Path(pinlane.__file__).parent), sampler.__file__, fetch.__file__)
FINALIZE = weakref.finalize.__call__.__code__
END = "end of an epoch"


class Preempted(Exception):
    """What a handler of SIGTERM might raise. Unlike KeyboardInterrupt, it is an ordinary one."""


def next_or_interrupt(batches, line, error=KeyboardInterrupt, code=LOADERS_CODE):
    """The next batch or `END`. If `line` lines of `code` run first, it raises `error` there."""
    pid, left, outer = os.getpid(), line, sys.gettrace()

    def handler(frame, event, _):
        nonlocal left
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(code):
            return None
        if event == "line" and not is_finalising(frame):
            left -= 1
            if left < 0:
                raise error
        return handler

    # The collector would close other loaders' generators, at a line that differs from run to run.
    gc.disable()
    sys.settrace(handler)
    try:
        return next(batches, END)
    except error:
        left = 0
        raise
    finally:
        sys.settrace(outer)
        gc.enable()
        assert left >= 0, f"the interrupt at line {line} was swallowed"


def is_finalising(frame):
    """Python drops an exception that is raised inside `__del__` or a `weakref.finalize`."""
    if frame is None:
        return False
    code = frame.f_code
    return code.co_name == "__del__" or code is FINALIZE or is_finalising(frame.f_back)
