"""Packing a queue's items: exactly, with shared tensors by reference, and for any device."""

import pickle
from typing import Any

from . import _native
from ._descriptors import Depot
from ._interrupts import ignoring
from ._packing import PICKLE, Packer, Unpacker, unpack
from ._values import Tagged

# A pickle of more bytes is cheaper as an array, and then has no limit on its size.
_LONG_PICKLE = 8 << 10


class ItemPacker(Packer):
    """It is its own `shared` too, whose references stay valid after this process has ended."""

    def __init__(self, depot: Depot | None) -> None:
        shared: Any = self
        super().__init__(exact=True, shared=shared)
        self._depot = depot
        self.references: list[bytes] = []
        """Those of the item that is being put. Each holds its storage until it is opened."""

    def pack(self, obj: Any) -> Tagged:
        payload, leaves, table = super().pack(obj).value
        if len(payload) > _LONG_PICKLE:
            payload = memoryview(payload)
        # A queue lies in host memory.
        devices = [(at, str(it.device)) for at, it in enumerate(leaves) if _is_cuda(it)]
        leaves = [it.cpu() if _is_cuda(it) else it for it in leaves]
        return Tagged(PICKLE, (payload, leaves, table, devices))

    def reference(self, storage: Any) -> tuple[str, bytes] | None:
        """`None` for a storage that has to be copied."""
        from ._shared_storage import lasting_reduction

        if not (reduction := lasting_reduction(storage, self._depot)):
            return None
        self.references.append(pickle.dumps(reduction))
        return "reduction", self.references[-1]

    def take_back(self) -> None:
        """Lets go of the shared storages of an item that was not put."""
        for reference in self.references:
            from ._shared_storage import open_reference

            with ignoring(OSError):
                open_reference("reduction", reference)


class ItemUnpacker(Unpacker):
    def __init__(self) -> None:
        super().__init__(allow_pickle=True)

    def rebuild(self, tag: str, parts: Any) -> Any:
        if tag != PICKLE:
            return super().rebuild(tag, parts)
        payload, leaves, table, devices = parts
        for at, device in devices:
            leaves[at] = _native.to_torch(leaves[at]).to(device)
        return unpack((payload, leaves, table))


def _is_cuda(leaf: Any) -> bool:
    return bool(getattr(leaf, "is_cuda", False))
