"""Getting the dataset to a worker that is not forked.

`Process.start()` blocks until the child has read its arguments, which it does only after importing
the main module. A parcel's contents follow through a pipe of their own once every worker has been
started, so that the workers import side by side.
"""

import dataclasses
import io
import pickle
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_tensor

from ._fetcher import Recipe


class Parcel:
    """A recipe, for one worker. `twin` is another worker's, whose bytes it may share."""

    def __init__(self, recipe: Recipe, twin: "Parcel | None" = None) -> None:
        self._recipe: Recipe | None = recipe
        self._bytes: bytes = twin._bytes if twin else b""
        self._pipe: tuple[Any, Any] | None = None
        self._host_copies: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Locks and descriptors can be pickled only here, inside `start()`.
        pickled = self._dump(self._recipe, "the dataset")
        if pickled != self._bytes:
            self._bytes = pickled
        self._pipe = Pipe(duplex=False)
        return Sealed, (self._pipe[0],)

    def _dump(self, obj: Any, name: str) -> bytes:
        file = io.BytesIO()
        try:
            _HostPickler(file, self._host_copies).dump(obj)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            if isinstance(obj, Recipe):
                for field in dataclasses.fields(obj):
                    self._dump(getattr(obj, field.name), field.name)
            message = f"{name} must be picklable, because the workers are not forked: {error}"
            raise type(error)(message) from None
        return file.getvalue()

    def deliver(self) -> None:
        """Waits only if the pipe is full. A worker that has died is noticed elsewhere."""
        if self._pipe:
            reader, writer = self._pipe
            reader.close()
            with writer, suppress(OSError):
                writer.send_bytes(self._bytes)

    def open(self) -> Recipe:
        """In a forked worker."""
        assert self._recipe is not None
        return self._recipe


class Sealed:
    """A parcel, as it reaches a worker that was not forked."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def open(self) -> Recipe:
        with self._reader:
            recipe: Recipe = pickle.loads(self._reader.recv_bytes())
        return recipe


class _HostPickler(ForkingPickler):
    """Sends device memory through the host. torch's own IPC is unproven, and may deliver zeros."""

    def __init__(self, file: io.BytesIO, host_copies: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        # Their descriptors must stay open until the worker has been started.
        self._host_copies = host_copies

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and obj.is_cuda:
            if type(obj) is not torch.Tensor or obj.layout is not torch.strided or obj.is_nested:
                return obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            # torch's own reduction cannot be unpickled for its newer dtypes.
            geometry = (obj.storage_offset(), obj.size(), obj.stride(), obj.requires_grad)
            return rebuild_tensor, (torch.Tensor, obj._typed_storage(), geometry)
        if isinstance(obj, torch.UntypedStorage) and obj.is_cuda:
            self._host_copies.append(obj.cpu())
            return _upload, (self._host_copies[-1], obj.device)
        return NotImplemented


def _upload(storage: Any, device: torch.device) -> Any:
    return storage.to(device=device)
