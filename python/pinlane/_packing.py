"""Pickling that keeps arrays out of the pickle, so that they can travel in an arena.

A packed object is `Tagged("pickle", (pickle, leaves, table))`. The leaves are arrays. The table
says how torch's tensors lie in them.
"""

from __future__ import annotations

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from . import _native
from ._values import Tagged

if TYPE_CHECKING:
    from ._tensor_packing import Views

PICKLE = "pickle"


def pack(obj: Any, views: Views | None = None) -> Tagged:
    """`views` is a fresh collector of torch's tensors; by default, one for the host."""
    if views is None and "torch" in sys.modules:
        from ._tensor_packing import Views

        views = Views()
    file = io.BytesIO()
    packer = _Packer(file, views)
    packer.dump(obj)
    table = views.place(packer.leaves) if views else []
    return Tagged(PICKLE, (file.getvalue(), packer.leaves, table))


def unpack(packed: tuple[bytes, list[Any], list[Any]]) -> Any:
    payload, leaves, table = packed
    unpacker = _Unpacker(io.BytesIO(payload))
    unpacker.leaves = leaves
    if table:
        from ._tensor_packing import rebuild

        unpacker.views = rebuild(table, leaves)
    return unpacker.load()


def take_array(leaf: int, dtype: Any, shape: tuple[int, ...], order: str, is_memmap: bool) -> Any:
    """Stands in a pickle for a NumPy array."""
    raise pickle.UnpicklingError("this pickle's arrays travel apart from it")


def take_view(row: int) -> Any:
    """Stands in a pickle for a torch tensor."""
    raise pickle.UnpicklingError("this pickle's tensors travel apart from it")


def take_leaf(leaf: int) -> Any:
    """Stands in a pickle for a `pinlane.Tensor`."""
    raise pickle.UnpicklingError("this pickle's tensors travel apart from it")


class _Packer(ForkingPickler):
    def __init__(self, file: io.BytesIO, views: Views | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.leaves: list[Any] = []
        self._views = views
        # Every leaf of an uploaded batch goes to the device, where no NumPy array can be.
        self._numpy = None if views and views.device else sys.modules.get("numpy")

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _native.Tensor:
            self.leaves.append(obj)
            return take_leaf, (len(self.leaves) - 1,)
        numpy = self._numpy
        is_array = numpy and type(obj) in (numpy.ndarray, numpy.memmap)
        if numpy and is_array and obj.nbytes and not obj.dtype.hasobject:
            order = "F" if obj.flags.f_contiguous and not obj.flags.c_contiguous else "C"
            elements = numpy.asarray(obj.T if order == "F" else obj)
            self.leaves.append(elements[..., None].view(numpy.uint8))
            return take_array, (
                len(self.leaves) - 1,
                obj.dtype,
                obj.shape,
                order,
                type(obj) is numpy.memmap,
            )
        return self._views.reduce(obj) if self._views else NotImplemented


class _Unpacker(pickle.Unpickler):
    leaves: list[Any]
    views: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module != __name__:
            return super().find_class(module, name)
        if name == take_view.__name__:
            return self.views.__getitem__
        if name == take_leaf.__name__:
            return self.leaves.__getitem__
        leaves = self.leaves
        return lambda leaf, *layout: _as_array(leaves[leaf], *layout)


def _as_array(
    leaf: _native.Tensor, dtype: Any, shape: tuple[int, ...], order: Any, is_memmap: bool
) -> Any:
    import numpy

    # A `Sender` cannot know that its receiver uploads every leaf.
    memory: Any = leaf if leaf.device == "cpu" else numpy.from_dlpack(leaf, device="cpu")
    array: Any = numpy.ndarray(shape, dtype, buffer=memory, order=order)
    return array.view(numpy.memmap) if is_memmap else array
