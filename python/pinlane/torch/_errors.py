"""Carrying a worker's exception to the consumer, with its type, its attributes and its traceback.

pickle calls an exception's constructor with its `args`, which fails for many classes. So an
exception travels in parts, and is rebuilt without its constructor. A part that does not pickle is
left out, and a class that the consumer lacks gives way to its nearest base.
"""

import io
import multiprocessing
import pickle
import re
import traceback
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NoReturn

from .._interrupts import ignoring

_FORK_ADVICE = (
    "\nA forked worker cannot use an accelerator that its parent has initialised. Keep the "
    "dataset's tensors on the host and pass device= to the DataLoader, or pass "
    'multiprocessing_context="spawn".\n'
)
_FAILS_AFTER_FORK = re.compile(
    r"Cannot re-initialize|CUDA_ERROR_NOT_INITIALIZED|(CUDA|cudaError).*initialization error"
)
# `obj` is whatever an AttributeError was raised on, which may be the whole dataset.
_LEFT_BEHIND = ("args", "obj")
# Unlike `setattr`, this works on a frozen dataclass.
_set = BaseException.__setattr__


class WorkerTraceback(Exception):
    """The cause of an exception from a worker, on a Python whose exceptions have no notes."""


class _Message(str):
    """A message that equals the worker's, and prints with the traceback, as under torch."""

    full: str

    def __str__(self) -> str:
        return self.full

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.full,)


class _KeyMessage(_Message):
    """A KeyError prints the `repr` of its key."""

    __repr__ = _Message.__str__


def report_error(error: BaseException, worker: int | None) -> bytes:
    """`worker` is `None` for the server of a shared loader."""
    text = "".join(traceback.format_exception(error))
    is_spawned = type(multiprocessing.current_process()).__name__.startswith("Spawn")
    if _FAILS_AFTER_FORK.search(text) and not is_spawned:
        text += _FORK_ADVICE
    process = "the loader's server" if worker is None else f"DataLoader worker process {worker}"
    where = f"Caught {type(error).__name__} in {process}."
    return pickle.dumps((_take_apart(error, ()), f"{where}\nOriginal {text}"))


def raise_reported(report: bytes) -> NoReturn:
    raise _with_traceback(*pickle.loads(report))


def _with_traceback(parts: tuple[Any, ...], text: str) -> BaseException:
    error = _put_together(*parts)
    if len(error.args) == 1 and type(error.args[0]) is str:
        message = (_KeyMessage if isinstance(error, KeyError) else _Message)(error.args[0])
        message.full = text
        _set(error, "args", (message,))
    with ignoring(Exception):
        if text in str(error):
            return error
    # The class prints its attributes, not its message.
    if hasattr(error, "add_note"):
        _set(error, "__notes__", [*getattr(error, "__notes__", []), text])
    else:
        _set(error, "__cause__", WorkerTraceback(text))
    return error


class _PartPickler(pickle.Pickler):
    """Takes apart the exceptions inside an exception too, such as those of a group."""

    def __init__(self, file: io.BytesIO, outer: tuple[BaseException, ...]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._outer = outer

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, BaseException):
            return NotImplemented
        if any(obj is outer for outer in self._outer):
            raise pickle.PicklingError("the exception holds itself")
        return _put_together, _take_apart(obj, self._outer)


def _take_apart(error: BaseException, outer: tuple[BaseException, ...]) -> tuple[Any, ...]:
    def dump(part: Any) -> bytes:
        with ignoring(Exception):
            _PartPickler(file := io.BytesIO(), (*outer, error)).dump(part)
            return file.getvalue()
        return b""

    def describe(arg: Any) -> str:
        with ignoring(Exception):
            return arg if type(arg) is str else repr(arg)
        return object.__repr__(arg)

    classes = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    attributes = dict(vars(error))
    # Built-in exceptions keep attributes such as `errno` outside their `__dict__`.
    for cls in classes:
        for name, member in vars(cls).items():
            is_field = isinstance(member, (MemberDescriptorType, GetSetDescriptorType))
            if is_field and not name.startswith("__") and name not in _LEFT_BEHIND:
                with ignoring(Exception):
                    # A built-in field that is unset reads as None, and prints otherwise once set.
                    if (value := getattr(error, name)) is not None or cls.__module__ != "builtins":
                        attributes[name] = value
    # A class that defines how it is pickled, as those of extension modules do, knows best.
    own = b""
    if any("__reduce__" in vars(cls) and cls.__module__ != "builtins" for cls in classes):
        with ignoring(Exception):
            own = pickle.dumps(error)
    args = [(dump(arg), describe(arg)) for arg in error.args]
    return own, list(map(dump, classes)), args, {k: dump(v) for k, v in attributes.items()}


def _put_together(
    own: bytes, classes: list[bytes], args: list[tuple[bytes, str]], attributes: dict[str, bytes]
) -> BaseException:
    def load(pickled: bytes, otherwise: Any = None) -> Any:
        with ignoring(Exception):
            return pickle.loads(pickled)
        return otherwise

    arguments = tuple(load(*arg) for arg in args)
    error = load(own)
    if not isinstance(error, BaseException):
        error = _new(list(filter(None, map(load, classes))), arguments)
    _set(error, "args", arguments)
    for name, pickled in attributes.items():
        with ignoring(Exception):
            _set(error, name, pickle.loads(pickled))
    return error


def _new(classes: list[type[BaseException]], arguments: tuple[Any, ...]) -> BaseException:
    """An instance of the first class that can have one, made with no call of user code."""
    for cls in classes:
        base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        with ignoring(Exception):
            error: BaseException = base.__new__(cls, *arguments)
            return error
    return RuntimeError()
