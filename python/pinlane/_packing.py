"""How objects that are not built in become parts of a value tree, and come back.

The native module walks built-in containers and scalars. It asks a `Packer` about every other
object, and hands the tagged values that a `Packer` made to an `Unpacker`. Neither knows where the
tree goes.

As a last resort an object is pickled, with its arrays kept out of the pickle so that they can
travel in shared memory. That gives `Tagged("pickle", (pickle, leaves, table))`: the leaves are
arrays, and the table says how torch's tensors lie in them.
"""

from __future__ import annotations

import array
import copyreg
import functools
import importlib
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Literal

from . import _native, _numpy_packing
from ._values import Adapted, Tagged

if TYPE_CHECKING:
    from ._shared_storage import SharedStorages

Arrays = Literal["pinlane", "numpy", "torch"]
Packed = tuple[bytes, list[Any], list[Any]]

PICKLE = "pickle"
_ORDERED_DICT, _LONG_INT = "python.OrderedDict", "python.int"


@functools.cache
def _tensor_packing() -> Any:
    """Imported at first use, because it imports torch."""
    return importlib.import_module(f"{__package__}._tensor_packing")


class Packer:
    """Turns objects into parts of a value tree.

    By default, as much as possible stays readable from Rust and C, and needs no `allow_pickle`.
    With `exact`, the object keeps every type, attribute and shared part, and is pickled as a whole
    unless the tree alone can bring all that back.

    `repeatable` refuses what could be unpacked only once, such as a pipe. `device` is where the
    tensors will be uploaded. `empty` makes host tensors that can be sent without a copy. `shared`
    knows the storages that pass by reference.
    """

    def __init__(
        self,
        *,
        exact: bool = False,
        repeatable: bool = False,
        device: str | None = None,
        empty: Callable[..., Any] | None = None,
        shared: SharedStorages | None = None,
    ) -> None:
        self.exact = exact
        self._repeatable, self._device, self._empty = repeatable, device, empty
        # A tensor that passed by reference would stay on the host.
        self._shared = None if device else shared

    def adapt(self, obj: Any) -> Adapted:
        """An array, a tagged stand-in, or `None` for an object that has to be pickled."""
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        adapted: Adapted = None
        if torch and isinstance(obj, torch.Tensor):
            tensors = _tensor_packing()
            if self.exact:
                adapted = tensors.adapt_exactly(obj, self._shared is not None)
            else:
                adapted = tensors.adapt(obj)
        elif numpy and isinstance(obj, (numpy.ndarray, numpy.generic)):
            adapt = _numpy_packing.adapt_exactly if self.exact else _numpy_packing.adapt
            adapted = adapt(numpy, obj)
        elif self.exact:
            pass
        elif type(obj) is _native.Reservation:
            adapted = obj, "pinlane", 0
        elif type(obj) is int:
            adapted = Tagged(_LONG_INT, hex(obj))
        elif torch and type(obj) in (torch.Size, torch.dtype):
            adapted = _tensor_packing().adapt_attribute(obj)
        elif type(obj) is OrderedDict:
            # A model's `state_dict()` keeps its version numbers in an attribute.
            adapted = Tagged(_ORDERED_DICT, (dict(obj), vars(obj)))
        elif isinstance(obj, (bytearray, memoryview, array.array)) or hasattr(
            type(obj), "__dlpack__"
        ):
            adapted = obj, "pinlane", 0
        return adapted

    def pack(self, obj: Any) -> Tagged:
        """Pickles an object, and keeps its arrays apart."""
        views = None
        if "torch" in sys.modules:
            views = _tensor_packing().Views(self._device, self._empty, self._shared)
        file = io.BytesIO()
        pickler = _Pickler(file, views)
        if self._repeatable:
            pickler.dispatch_table = copyreg.dispatch_table
        pickler.dump(obj)
        table = views.place(pickler.leaves) if views else []
        return Tagged(PICKLE, (file.getvalue(), pickler.leaves, table))


class ChannelPacker(Packer):
    """Puts each pickled object's type after its parts, for a reader that will not unpickle it."""

    def pack(self, obj: Any) -> Tagged:
        name = f"{type(obj).__module__}.{type(obj).__qualname__}".removeprefix("builtins.")
        return Tagged(PICKLE, (*super().pack(obj).value, name))


class Unpacker:
    """Turns the tagged values that a `Packer` made back into objects.

    `arrays` names the library for all arrays; by default each has the type that was sent.
    """

    def __init__(self, *, arrays: Arrays | None = None, allow_pickle: bool = False) -> None:
        if arrays not in (None, "pinlane", "numpy", "torch"):
            raise ValueError(f"arrays must be 'pinlane', 'numpy', 'torch' or None, not {arrays!r}")
        if arrays:
            # A missing library is reported now, and not at the first batch.
            importlib.import_module(arrays)
        self.arrays, self._allow_pickle = arrays, allow_pickle

    def rebuild(self, tag: str, parts: Any) -> Any:
        if tag == PICKLE:
            if not self._allow_pickle:
                name = parts[3] if type(parts) is tuple and len(parts) > 3 else "object"
                raise ValueError(
                    f"the batch holds a pickled {name}, and was dropped. Send its contents in a "
                    "plain dict, list or tuple instead, or receive with allow_pickle=True if the "
                    "sender may run any code in this process"
                )
            return unpack(parts[:3])
        if tag == _LONG_INT:
            return int(parts, 16)
        if tag == _ORDERED_DICT:
            ordered = OrderedDict(parts[0])
            vars(ordered).update(parts[1])
            return ordered
        if tag == _numpy_packing.TAG:
            return _numpy_packing.rebuild(*parts)
        if tag.startswith("python.torch."):
            return _tensor_packing().rebuild_tagged(tag, parts)
        return Tagged(tag, parts)


def unpack(packed: Packed) -> Any:
    """Unpickles what `Packer.pack` made. It can be repeated. A leaf may be a torch tensor."""
    payload, leaves, table = packed
    views = _tensor_packing().rebuild(table, leaves) if table else []
    return _Unpickler(payload, leaves, views).load()


def replace_leaves(packed: Packed, replace: Callable[[Any, bool], Any]) -> Packed:
    """Calls `replace` with each leaf as a torch tensor, and whether it holds torch's tensors."""
    payload, leaves, table = packed
    of_tensors = {row if isinstance(row, int) else row[0] for row in table}
    replaced = [replace(_native.to_torch(it), at in of_tensors) for at, it in enumerate(leaves)]
    return payload, replaced, table


def _take_leaf(leaf: int) -> Any:
    """Stands in a pickle for a leaf. `_Unpickler` puts the real function in its place."""
    raise pickle.UnpicklingError("this pickle's arrays travel apart from it")


def _take_array(leaf: int, *layout: Any) -> Any:
    """As `_take_leaf`, for a NumPy array."""
    return _take_leaf(leaf)


def _take_view(row: int) -> Any:
    """As `_take_leaf`, for a row of the table."""
    return _take_leaf(row)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, views: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.leaves: list[Any] = []
        self._views = views
        self._numpy = numpy = sys.modules.get("numpy")
        self._array_types = (numpy.ndarray, numpy.memmap) if numpy else ()
        self._scalar_types = _numpy_packing.scalar_types(numpy) if numpy else {}
        self._other_types: set[type] = set()
        """Those met so far that are no arrays. A batch may have thousands of such objects."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._other_types:
            return NotImplemented
        if number := self._scalar_types.get(cls):
            # NumPy's own reduction takes several times as long. Only it keeps a NaN's bits.
            value = number(obj)
            return (cls, (value,)) if value == value else NotImplemented
        if cls is _native.Tensor:
            self.leaves.append(obj)
            return _take_leaf, (len(self.leaves) - 1,)
        if cls in self._array_types and obj.nbytes and not obj.dtype.hasobject:
            elements, order = _numpy_packing.as_bytes(self._numpy, obj)
            self.leaves.append(elements)
            return _take_array, (len(self.leaves) - 1, obj.dtype, obj.shape, order, cls)
        if not (self._views and isinstance(obj, self._views.TYPES)):
            if cls not in self._array_types:
                self._other_types.add(cls)
            return NotImplemented
        reduced = self._views.reduce(obj)
        return (_take_view, (reduced,)) if type(reduced) is int else reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, leaves: list[Any], views: list[Any]) -> None:
        super().__init__(io.BytesIO(payload))
        # These must not refer to `self`: the pickle's memo would keep the batch in a cycle.
        self._stand_ins: dict[str, Callable[..., Any]] = {
            _take_leaf.__name__: leaves.__getitem__,
            _take_view.__name__: views.__getitem__,
            _take_array.__name__: lambda at, *rest: _numpy_packing.from_bytes(leaves[at], *rest),
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._stand_ins:
            return self._stand_ins[name]
        return super().find_class(module, name)
