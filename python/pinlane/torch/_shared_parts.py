"""Finding what a dataset shares with other processes, and so may change under its workers."""

import functools
import mmap
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from multiprocessing import heap, managers, shared_memory, sharedctypes
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from .._interrupts import ignoring
from .._native import Arena

_SHARED = (
    *(sharedctypes.SynchronizedBase, heap.BufferWrapper, managers.BaseProxy),
    *(shared_memory.SharedMemory, Arena),
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A longer container holds samples, which are alike, so only so many of its items are looked at.
_ITEMS = 256
_MOST_PARTS = 100_000
_MOST_COMPARED = 4096

Part = tuple[str, Any]
"""An object, after the expression that leads to it."""


def parts_of(roots: Iterable[Part]) -> Iterator[Part]:
    """What the roots hold, and the globals that the user's own code among them names."""
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_PARTS:
        path, obj = queue.popleft()
        if id(obj) not in seen and not issubclass(
            type(obj), str | bytes | int | float | ModuleType
        ):
            seen[id(obj)] = obj
            yield path, obj
            # An object may be half made, or forbid being looked into.
            with ignoring(Exception):
                queue.extend(_members(path, obj))


def _members(path: str, obj: Any) -> Iterator[Part]:
    cls = type(obj)
    if issubclass(cls, type):
        if _is_users(getattr(sys.modules[obj.__module__], "__file__", None) or obj.__module__):
            yield from ((f"{obj.__name__}.{name}", it) for name, it in vars(obj).items())
            yield from ((base.__name__, base) for base in obj.__bases__)
        return
    if cls is FunctionType:
        code = obj.__code__
        if _is_users(code.co_filename):
            yield from ((name, obj.__globals__.get(name)) for name in code.co_names)
        yield from ((f"a default of {obj.__name__}", it) for it in obj.__defaults__ or ())
        for name, cell in zip(code.co_freevars, obj.__closure__ or (), strict=True):
            yield name, cell.cell_contents
        return
    if issubclass(cls, dict):
        yield from ((f"{path}[{key!r:.40}]", it) for key, it in islice(dict.items(obj), _ITEMS))
    elif cls in (list, tuple, set, deque) or issubclass(cls, tuple):
        yield from ((f"{path}[{at}]", it) for at, it in enumerate(islice(obj, _ITEMS)))
    elif cls is MethodType:
        yield from ((path, obj.__self__), (path, obj.__func__))
    elif cls is functools.partial:
        yield from (
            (path, obj.func),
            (f"{path}.args", obj.args),
            (f"{path}.keywords", obj.keywords),
        )
    elif cls is memoryview or _is_array(obj):
        yield path, obj.obj if cls is memoryview else obj.base
    yield cls.__name__, cls
    yield from ((f"{path}.{name}", it) for name, it in getattr(obj, "__dict__", {}).items())
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                yield f"{path}.{name}", getattr(obj, name, None)


def _is_users(file: str) -> bool:
    return file != "builtins" and not file.startswith(_LIBRARIES)


def _is_array(obj: Any) -> bool:
    return hasattr(type(obj), "__array_struct__")


def is_written_unseen(obj: Any) -> bool:
    """Whether it is shared memory to which a write leaves no trace."""
    if issubclass(type(obj), mmap.mmap):
        return "ACCESS_WRITE" in repr(obj) or "ACCESS_DEFAULT" in repr(obj)
    base = getattr(obj, "base", None) if _is_array(obj) else None
    return issubclass(type(obj), _SHARED) or is_shared_tensor(base)


def is_shared_tensor(obj: Any) -> bool:
    is_tensor = issubclass(type(obj), torch.Tensor) and obj.layout is torch.strided
    return is_tensor and obj.is_cpu and obj.is_shared()


def trace_of_writes(tensor: torch.Tensor) -> tuple[int, str]:
    """torch counts this process's writes in place. Values show any others, in a small tensor."""
    is_small = tensor.numel() <= _MOST_COMPARED and not (tensor.is_quantized or tensor.is_nested)
    return 0 if tensor.is_inference() else tensor._version, repr(is_small and tensor.tolist())
