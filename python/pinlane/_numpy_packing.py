"""NumPy's part of packing. Functions on the sending side take the module, which is optional."""

import functools
from collections.abc import Callable
from typing import Any

from . import _native
from ._values import Adapted, Tagged

TAG = "python.ndarray"
"""Marks an array or scalar whose dtype pinlane lacks, such as text, dates or records."""

# The codes of the dtypes that pinlane has.
_CODES = frozenset("?bBhHiIlLqQefdFD")


@functools.cache
def scalar_types(numpy: Any) -> dict[type, Callable[[Any], Any]]:
    """Each scalar type that pinlane has a dtype for, with the Python type that holds its value."""
    numbers = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
    dtypes = [numpy.dtype(numpy.dtype(code).name) for code in _CODES]
    return {dtype.type: numbers[dtype.kind] for dtype in dtypes}


def adapt(numpy: Any, obj: Any) -> Adapted:
    """An array or a scalar, unless it is more than its elements, as a masked array is."""
    is_scalar = isinstance(obj, numpy.generic)
    if not (is_scalar or type(obj) in (numpy.ndarray, numpy.memmap)):
        return None
    if obj.dtype.char in _CODES:
        return obj, "numpy scalar" if is_scalar else "numpy", 0
    array = numpy.asarray(obj)
    # A dtype that another package defines cannot be named by its description.
    if array.dtype.hasobject or array.dtype.isbuiltin == 2:
        return None
    elements, order = as_bytes(numpy, array)
    description = numpy.lib.format.dtype_to_descr(array.dtype)
    return Tagged(TAG, (elements, description, array.shape, order, is_scalar))


def adapt_exactly(numpy: Any, obj: Any) -> Adapted:
    """An array or a scalar, if a copy in C order is the same in every respect."""
    if type(obj) is not numpy.ndarray:
        return (obj, "numpy scalar", 0) if type(obj) in scalar_types(numpy) else None
    dtype = obj.dtype
    is_plain = dtype.isbuiltin == 1 and dtype.char in _CODES and not obj.flags.fnc
    return (obj, "numpy", id(obj)) if is_plain else None


def as_bytes(numpy: Any, array: Any) -> tuple[Any, str]:
    """A view of an array's bytes, and the order in which a copy of that view has the elements."""
    if not array.nbytes:
        return numpy.empty(0, numpy.uint8), "C"
    order = "F" if array.flags.fnc else "C"
    elements = numpy.asarray(array.T if order == "F" else array)
    return elements[..., None].view(numpy.uint8), order


def from_bytes(leaf: Any, dtype: Any, shape: tuple[int, ...], order: Any, cls: Any = None) -> Any:
    """The array that `as_bytes` was given, over the memory of a pinlane or a torch tensor."""
    import numpy

    if not isinstance(leaf, _native.Tensor):
        memory = leaf.numpy()
    elif leaf.device == "cpu":
        memory = numpy.asarray(leaf)
    else:
        # A `Sender` cannot know that its receiver uploads every leaf.
        memory = numpy.from_dlpack(leaf, device="cpu")  # type: ignore[arg-type,unused-ignore]
    array: Any = numpy.ndarray(shape, dtype, buffer=memory, order=order)
    return array if cls in (None, numpy.ndarray) else array.view(cls)


def rebuild(
    leaf: _native.Tensor, description: Any, shape: tuple[int, ...], order: str, is_scalar: bool
) -> Any:
    """The array or scalar of a value under `TAG`."""
    import numpy

    dtype = numpy.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError(f"an array of Python objects cannot lie in shared memory: {dtype}")
    array = from_bytes(leaf, dtype, shape, order)
    return array[()] if is_scalar else array
