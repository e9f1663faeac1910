"""Passing the storages that a user shared with `share_memory_()` by reference.

A reference only names memory that the consumer has as well. Unlike a descriptor sent by torch, it
can be opened any number of times, also after its worker has died, and leaks nothing if it never is.
"""

import multiprocessing
import os
import pickle
from typing import Any

import torch
from torch.multiprocessing import reductions

from ._descriptors import Depot
from ._interrupts import ignoring

Reference = tuple[Any, ...]

# By address, which a weak reference keeps from being reused. An attribute on the storage would be
# simpler, but torch 2.4 loses those of a shared one.
_private = reductions.SharedCache()


def mark_as_private(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Notes that only the start of a worker shared this storage, so that batches get copies."""
    _private[storage._cdata] = reductions.StorageWeakRef(storage)
    return storage


def is_shared_on_purpose(storage: torch.UntypedStorage) -> bool:
    return storage.is_shared() and storage._cdata not in _private


def _descriptor_of(storage: Any) -> int:
    """Negative for a storage that is shared by name."""
    with ignoring(RuntimeError):
        return int(storage._get_shared_fd())
    return -1


def _identity(descriptor: int) -> tuple[int, int] | None:
    with ignoring(OSError):
        identity: tuple[int, int] = reductions.fd_id(descriptor)
        return identity
    return None


class SharedStorages:
    """The shared storages that a worker got from its consumer. Make it before user code runs."""

    def __init__(self) -> None:
        descriptors = os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []
        self._inherited = {_identity(int(descriptor)) for descriptor in descriptors} - {None}
        # Kept open here, in case the consumer drops its own.
        self._referenced: dict[int, torch.UntypedStorage] = {}

    def reference(self, storage: Any) -> Reference | None:
        """`None` for a storage that has to be copied."""
        if not is_shared_on_purpose(storage) or storage.device.type != "cpu":
            return None
        descriptor = _descriptor_of(storage)
        reference: Reference | None = None
        if descriptor >= 0:
            if (identity := _identity(descriptor)) in self._inherited:
                reference = ("descriptor", storage.nbytes(), identity, os.getpid(), descriptor)
        elif storage.filename is None:
            # The "file_system" strategy. torch puts the id of the creating process in each name.
            manager, name, size = storage._share_filename_cpu_()
            consumer = multiprocessing.parent_process()
            if consumer and f"torch_{consumer.pid}_".encode() in name:
                reference = ("name", manager, name, size)
        if reference:
            self._referenced[storage._cdata] = storage
        return reference


def lasting_reduction(storage: Any, depot: Depot | None) -> tuple[Any, ...] | None:
    """How a queue's getter opens a shared storage, once, even after its putter has dropped it.

    `None` for a storage that has to be copied.
    """
    if storage.device.type != "cpu" or not storage.nbytes() or not is_shared_on_purpose(storage):
        return None
    cls, descriptor = torch.UntypedStorage, _descriptor_of(storage)
    if descriptor >= 0 and depot:
        return reductions.rebuild_storage_fd, (cls, depot.keep(descriptor), storage.nbytes())
    if descriptor < 0 and storage.filename is None:
        where = storage._share_filename_cpu_()
        storage._shared_incref()
        return reductions.rebuild_storage_filename, (cls, *where)
    return None


def open_reference(kind: str, *where: Any) -> torch.UntypedStorage:
    if kind == "reduction":
        rebuild, arguments = pickle.loads(where[0])
        return rebuild(*arguments)  # type: ignore[no-any-return]
    key = where[1]  # the name, or the identity of the file
    storage: Any = reductions.storage_from_cache(torch.UntypedStorage, key)
    if storage is None:
        open_anew = torch.UntypedStorage._new_shared_filename_cpu if kind == "name" else _map
        storage = open_anew(*where)
        reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
    return storage  # type: ignore[no-any-return]


def _map(size: int, identity: tuple[int, int], worker: int, descriptor: int) -> Any:
    """A forked worker's descriptor has the same number here, unless this process has closed it."""
    map_file = torch.UntypedStorage._new_shared_fd_cpu  # type: ignore[attr-defined]
    if _identity(descriptor) == identity:
        return map_file(descriptor, size)
    with ignoring(OSError), open(f"/proc/{worker}/fd/{descriptor}", "r+b", buffering=0) as file:
        if _identity(file.fileno()) == identity:
            return map_file(file.fileno(), size)
    raise RuntimeError(
        f"a batch refers to a shared tensor of {size} bytes that this process has dropped, and "
        f"the worker that sent it (pid {worker}) has ended: keep the tensor until the epoch is over"
    )
