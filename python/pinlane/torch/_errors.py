"""Carrying a worker's exception to the consumer."""

import pickle
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from torch._utils import ExceptionWrapper

_FORK_ADVICE = (
    "\nA forked worker cannot use CUDA. Return host tensors and pass device= to the DataLoader, "
    'or pass multiprocessing_context="spawn".\n'
)


def report_error(error: BaseException, worker: int) -> bytes:
    """An exception as its traceback and its classes, since it may not pickle, nor they."""
    classes = []
    for cls in type(error).__mro__:
        with suppress(Exception):
            if issubclass(cls, BaseException):
                classes.append(pickle.dumps(cls))
    text = "".join(traceback.format_exception(error))
    if "Cannot re-initialize CUDA in forked subprocess" in text:
        text += _FORK_ADVICE
    return pickle.dumps((classes, text, worker))


def raise_reported(report: bytes) -> NoReturn:
    """Raises a worker's exception as torch does, as the nearest class that exists here."""
    classes, text, worker = pickle.loads(report)
    wrapper: Any = ExceptionWrapper.__new__(ExceptionWrapper)
    wrapper.exc_msg, wrapper.where = text, f"in DataLoader worker process {worker}"
    for pickled in classes:
        with suppress(Exception):
            wrapper.exc_type = pickle.loads(pickled)
            break
    wrapper.reraise()
    raise AssertionError("reraise returned")
