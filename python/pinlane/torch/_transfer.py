"""One batch on its way to user code."""

import sys
from typing import Any

import torch

from .. import _native
from .._packing import Packer, unpack
from . import _accelerator
from ._containers import replace_plain


class Uploads:
    """The copies of one batch, and the memory that they read. Start them inside a `with`."""

    def __init__(self) -> None:
        self._streams: set[_accelerator.SideStream] = set()
        self._events: list[tuple[torch.device, Any]] = []
        self._sources: list[torch.Tensor] = []

    def start(self, device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
        stream = _accelerator.side_stream(device)
        self._streams.add(stream)
        self._sources.append(tensor)
        return _accelerator.beside_captures(device, lambda: stream.copy(tensor))

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._events = [(stream.device, stream.record_event()) for stream in self._streams]
        if failure:
            self.wait()

    def wait(self) -> None:
        """Waits for these copies alone, and releases their sources."""
        for device, event in self._events:
            _accelerator.beside_captures(device, event.synchronize)
        self._sources.clear()


class Transfer:
    def __init__(self, is_packed: bool) -> None:
        self.value: Any = None
        self.is_packed = is_packed
        self.uploads = Uploads()
        self.on_device: list[torch.Tensor] = []
        """Allocated on a side stream."""
        self.in_arena: list[torch.Tensor] = []
        """In registered memory, which needs a fence before it is reused."""
        self.copy_reason: str | None = None
        """Why tensors were copied that might have been handed out."""

    def copy_to(self, device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
        if not _accelerator.has_streams(device):
            return tensor.to(device, copy=True)
        self.on_device.append(self.uploads.start(device, tensor))
        return self.on_device[-1]

    def finish(self) -> Any:
        """The batch, whose tensors are complete and belong to the current stream.

        The host waits for the copies. A stream could not: it may be capturing, and the source
        blocks would need a watcher.
        """
        self.uploads.wait()
        for tensor in self.on_device:
            tensor.record_stream(getattr(torch, tensor.device.type).current_stream(tensor.device))
        # Unpickling may run kernels, which belong on the consumer's stream.
        return unpack(self.value) if self.is_packed else self.value


def upload_local(batch: Any, device: torch.device) -> Any:
    """Moves the tensors of a batch that was made in this process."""
    items: list[Any] = []
    replace_plain(batch, items.append)
    transfer = Transfer(is_packed=not all(map(_is_plain, items)))

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.device == device:
            return leaf
        return transfer.copy_to(device, leaf.contiguous())

    def move_leaf(leaf: Any) -> Any:
        is_array = not isinstance(leaf, torch.Tensor | _native.Tensor)
        return torch.from_numpy(leaf.copy()) if is_array else move(leaf)

    with transfer.uploads:
        if transfer.is_packed:
            # Pickling finds the tensors in any object, and keeps shared storages shared.
            payload, leaves, table = Packer(device=str(device)).pack(batch).value
            transfer.value = payload, [move_leaf(leaf) for leaf in leaves], table
        else:
            transfer.value = replace_plain(batch, move)
    return transfer.finish()


def _is_plain(item: Any) -> bool:
    if type(item) is torch.Tensor:
        is_dense = item.layout is torch.strided and not (item.is_nested or item.is_quantized)
        return is_dense and item.is_contiguous() and not (item.requires_grad or vars(item))
    numpy = sys.modules.get("numpy")
    is_array = numpy and type(item) is numpy.ndarray and not item.dtype.hasobject
    return item is None or isinstance(item, int | float | str | bytes) or bool(is_array)
