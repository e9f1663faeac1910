"""Getting the dataset to a worker that is not forked.

`Process.start()` blocks until the child has read its arguments, which it does only after importing
the main module. So the dataset follows through a pipe of its own once every worker has been
started, and the workers import side by side.
"""

import dataclasses
import io
import pickle
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from .._interrupts import ignoring
from .._shared_storage import is_shared_on_purpose, mark_as_private
from .._tensor_packing import to_device
from ._fetcher import Recipe


class RecipeSender:
    """Brings a recipe to one worker. `previous` is the last worker's, whose copies it reuses."""

    def __init__(self, recipe: Recipe, previous: "RecipeSender | None" = None) -> None:
        self._recipe: Recipe | None = recipe
        self._bytes: bytes = previous._bytes if previous else b""
        self._pipe: tuple[Any, Any] | None = None
        # Shared copies of storages, whose descriptors must stay open until the worker has started.
        self._copies: dict[int, tuple[Any, Any]] = previous._copies if previous else {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Locks and descriptors can be pickled only here, inside `start()`.
        pickled = self._dump(self._recipe, "the dataset")
        if pickled != self._bytes:
            self._bytes = pickled
        self._pipe = Pipe(duplex=False)
        return RecipeReceiver, (self._pipe[0],)

    def _dump(self, obj: Any, name: str) -> bytes:
        file = io.BytesIO()
        try:
            _DatasetPickler(file, self._copies).dump(obj)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            if isinstance(obj, Recipe):
                for field in dataclasses.fields(obj):
                    self._dump(getattr(obj, field.name), field.name)
            message = f"{name} must be picklable, because the workers are not forked: {error}"
            raise type(error)(message) from None
        return file.getvalue()

    def send(self) -> None:
        """Waits only if the pipe is full. A worker that has died is noticed elsewhere."""
        if self._pipe:
            reader, writer = self._pipe
            reader.close()
            with writer, ignoring(OSError):
                writer.send_bytes(self._bytes)

    def open(self) -> Recipe:
        """The recipe, in a forked worker."""
        assert self._recipe is not None
        return self._recipe


class RecipeReceiver:
    """What a `RecipeSender` becomes in a worker that was not forked."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def open(self) -> Recipe:
        with self._reader:
            recipe: Recipe = pickle.loads(self._reader.recv_bytes())
        return recipe


class _DatasetPickler(ForkingPickler):
    """Brings every storage to the worker through shared host memory.

    torch moves a host storage there and frees its old memory, even under a NumPy view. So a storage
    that may have such a view is copied instead. So is a device's, since torch's own IPC is unproven
    and may deliver zeros.
    """

    def __init__(self, file: io.BytesIO, copies: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._copies = copies
        self._exported: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type != "meta":
            return self._reduce_storage(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta or (tensor.requires_grad and not tensor.is_leaf):
            return NotImplemented
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and tensor.layout is torch.strided and tensor._use_count() > 1:
            # Something outside Python holds the tensor, which may be a DLPack consumer.
            self._exported.add(tensor.untyped_storage()._cdata)
        if tensor.is_cpu and (tensor.layout is not torch.strided or tensor.is_nested):
            return NotImplemented
        # Unlike the reduction of torch.multiprocessing, this one keeps quantization and lazy signs.
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return to_device, (self._shared_copy(storage), str(storage.device))
        if is_shared_on_purpose(storage) or not storage.nbytes():
            return NotImplemented
        # torch marks a storage as not resizable when NumPy views it, or when it views NumPy's.
        is_viewed = not storage.resizable() or storage._cdata in self._exported
        if not storage.is_shared() and (is_viewed or storage._cdata in self._copies):
            storage = self._shared_copy(storage)
        return _rebuild_private, reduce_storage(mark_as_private(storage))

    def _shared_copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage._cdata not in self._copies:
            copy = mark_as_private(torch.UntypedStorage._new_shared(storage.nbytes()))
            # The original is kept so that no other storage takes its address.
            self._copies[storage._cdata] = storage, copy.copy_(storage)
        shared: torch.UntypedStorage = self._copies[storage._cdata][1]
        return shared


def _rebuild_private(rebuild: Any, arguments: tuple[Any, ...]) -> torch.UntypedStorage:
    return mark_as_private(rebuild(*arguments))
