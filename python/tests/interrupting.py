"""Raising an exception at a chosen line of the loader's code, as a signal handler might."""

import os
import sys
from pathlib import Path

from torch.utils.data import sampler
from torch.utils.data._utils import fetch

import pinlane

# torch's own samplers and fetchers are part of the loader, as far as its user is concerned.
LOADERS_CODE = (str(Path(pinlane.__file__).parent), sampler.__file__, fetch.__file__)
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

    sys.settrace(handler)
    try:
        return next(batches, END)
    except error:
        left = 0
        raise
    finally:
        sys.settrace(outer)
        assert left >= 0, f"the interrupt at line {line} was swallowed"


def is_finalising(frame):
    """Python drops an exception that is raised inside `__del__`."""
    return frame is not None and (frame.f_code.co_name == "__del__" or is_finalising(frame.f_back))
