"""torch's accelerator: its pinned memory, and copies into its allocator."""

import ctypes
import functools
import gc
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _native

_T = TypeVar("_T")
_HIP_CAPTURE_MODE_RELAXED = 2


def available(pin_memory_device: str) -> str | None:
    """The kind of device that torch's own loader would pin for. This initialises its driver."""
    with warnings.catch_warnings():
        # torch warns of a driver that is too old for it, though it may do for pinlane.
        warnings.simplefilter("ignore")
        if not hasattr(torch, "accelerator"):
            kind = torch.device(pin_memory_device or "cuda").type
            return kind if device_count(kind) else None
        found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        return found.type if found else None


def device_count(kind: str) -> int:
    module: Any = getattr(torch, kind, None)
    # `torch.mps` has had `is_available` only since 2.5.
    if module is None or not getattr(module, "is_available", lambda: True)():
        return 0
    return int(module.device_count())


def numbered(device: torch.device) -> torch.device:
    """Asks torch only once it has initialised the device; until then the first is current."""
    if device.index is not None:
        return device
    module = getattr(torch, device.type, None)
    is_initialized = getattr(module, "is_initialized", lambda: False)
    return torch.device(device.type, module.current_device() if module and is_initialized() else 0)


def is_nvidia(device: torch.device) -> bool:
    """ROCm's devices are called `cuda` too."""
    return device.type == "cuda" and not torch.version.hip


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


@functools.cache
def open_fencer(device: torch.device) -> _native.Fencer | str:
    """pinlane's own access to the device, or why there is none."""
    if not is_nvidia(device):
        return "arenas can be registered only with NVIDIA's driver"
    try:
        return _native.Fencer(str(device))
    except _native.Error as error:
        return str(error)


def beside_captures(device: torch.device, action: Callable[[], _T]) -> _T:
    """Runs `action` so that its allocations and waits do not invalidate a graph capture."""
    if device.type == "cuda" and torch.version.hip and (exchange := _hip_mode_exchange()):
        mode = ctypes.byref(ctypes.c_int(_HIP_CAPTURE_MODE_RELAXED))
        exchange(mode)
        try:
            return action()
        finally:
            exchange(mode)
    fencer = open_fencer(device)
    result: _T = action() if isinstance(fencer, str) else fencer.run_relaxed(action)
    return result


@functools.cache
def _hip_mode_exchange() -> Callable[[Any], int] | None:
    """From the runtime that torch is linked to. torch does not offer the call in Python."""
    return getattr(ctypes.CDLL(torch._C.__file__), "hipThreadExchangeStreamCaptureMode", None)


def pin(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    """The tensor itself if it is pinned already."""
    # Before torch had `accelerator`, it pinned for CUDA unless told otherwise.
    is_implied = kind == "cuda" or hasattr(torch, "accelerator")
    return tensor.pin_memory() if is_implied else tensor.pin_memory(torch.device(kind))


def block_of(tensor: torch.Tensor) -> _native.Tensor | None:
    """The block that a tensor lies in, if it is one of pinlane's."""
    return getattr(tensor.untyped_storage(), "_pinlane_block", None)


class SideStream:
    """A stream that only copies, so that waiting for it never waits for the user's work."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, getattr(torch, device.type)
        # torch deals its streams out of one small ring for each priority. The default ring soon
        # gives this stream to someone else too.
        self._stream = self._module.Stream(device, priority=-1)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy into torch's allocator. Keep `tensor` until an event has passed."""
        if tensor.is_cuda and (block := block_of(tensor)) is not None:
            # Makes the stream wait for pinlane's own upload, if the worker sent through the host.
            block.__dlpack__(stream=self._stream.cuda_stream)
        module = self._module
        with module.device(self.device):
            previous = module.current_stream()
            try:
                module.set_stream(self._stream)
                source = pin(tensor, self.device.type) if tensor.is_cpu else tensor
                copy = source.to(self.device, non_blocking=True, copy=True)
                module.set_stream(previous)
            except BaseException:
                # A `finally` could itself be cut short by a signal handler's exception.
                module.set_stream(previous)
                raise
        return copy

    def record_event(self) -> Any:
        event = self._module.Event(**{"blocking": True} if self.device.type == "cuda" else {})
        event.record(self._stream)
        return event


side_stream = functools.cache(SideStream)


def _reset_in_child() -> None:
    if side_stream.cache_info().currsize:
        # Freeing an uploaded tensor records an event, which aborts a forked child. The parent's
        # garbage may hold such a tensor, so the child must never collect it.
        gc.freeze()
    side_stream.cache_clear()
    open_fencer.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
