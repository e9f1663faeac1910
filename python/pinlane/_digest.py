"""A hash of an object's contents that is the same in every process."""

import ctypes
import hashlib
import pickle
import sys
from types import SimpleNamespace
from typing import Any


def digest(obj: Any) -> int:
    """64 bits, from all that pickling the object would keep."""
    try:
        return _hash(obj, remembers=False)
    except (ValueError, RecursionError):
        # Only the pickler's memo can end a cycle.
        return _hash(obj, remembers=True)


def _hash(obj: Any, remembers: bool) -> int:
    """The memo tells equal objects from identical ones, which differs from run to run."""
    state = hashlib.blake2b(digest_size=8)
    pickler = _Pickler(SimpleNamespace(write=state.update), protocol=4)
    pickler.fast = not remembers
    pickler.dump(obj)
    return int.from_bytes(state.digest(), "little")


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        """Stands in for objects whose pickles hold addresses, or an order that hashing decides."""
        if isinstance(obj, (set, frozenset)):
            return sorted(map(digest, obj))
        # A dict may have been filled from a set. A stand-in has no memo to end a cycle.
        if type(obj) is dict and self.fast and all(type(key) is str for key in obj):
            return "dict", sorted(obj.items())
        torch = sys.modules.get("torch")
        if not torch:
            return None
        if isinstance(obj, torch.TypedStorage):
            obj = obj._untyped_storage
        if isinstance(obj, torch.UntypedStorage):
            obj = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj)
        if not (isinstance(obj, torch.Tensor) and _is_its_elements(torch, obj)):
            return None
        dense = obj.as_subclass(torch.Tensor).detach().cpu()
        dense = dense.resolve_conj().resolve_neg().contiguous()
        elements = ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b""
        return type(obj).__qualname__, str(dense.dtype), tuple(dense.shape), elements, vars(obj)


def _is_its_elements(torch: Any, tensor: Any) -> bool:
    """Any other kind of tensor pickles as parts that are."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
