"""Where batches arrive: in pageable memory, pinned, or on a device."""

import copy
import ctypes
import warnings
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

from .. import _native
from .._packing import unpack
from .._probe import probe

_NO_ACCELERATOR = (
    "'pin_memory' argument is set as true but no accelerator is found, "
    "then device pinned memory won't be used."
)
_NOT_ON_MPS = (
    "'pin_memory' argument is set as true but not supported on MPS now, "
    "device pinned memory won't be used."
)

HOLDERS: dict[type, tuple[str, ...]] = {}
"""Exact types whose `pin_memory` only pins these attributes. They are walked as containers."""


def parse_device(device: Any) -> torch.device | None:
    """The `device` option. The host is `None`."""
    if device is None:
        return None
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the host or a CUDA device, not {device!r}")
    return parsed if parsed.type == "cuda" else None


def _numbered(device: torch.device) -> str:
    """Asks torch only once it has initialised CUDA; until then the current device is the first."""
    index: int | None = device.index
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return f"cuda:{index}"


def _torch_accelerator() -> str | None:
    with warnings.catch_warnings():
        # torch warns of a driver that is too old for it, though it may do for us.
        warnings.simplefilter("ignore")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else None


class Placement:
    """Fixes the device when it is made, and leaves CUDA alone until `settle`."""

    def __init__(self, device: torch.device | None, pin_memory_device: str) -> None:
        self.device = _numbered(device) if device else None
        self.pins = False
        self.pins_arenas = False
        pin_device = torch.device(pin_memory_device or "cuda")
        is_ours = pin_device.type == "cuda" and not torch.version.hip
        self._pin_device = _numbered(pin_device) if is_ours else None
        self._accelerator: str | None = None

    def settle(self, pin_memory: bool, has_workers: bool = True) -> None:
        """Initialises CUDA if it is needed, so call it once the workers have been forked."""
        self.pins = self.pins_arenas = False
        if not (pin_memory or self.device):
            return
        self._accelerator = _torch_accelerator()
        if self._accelerator == "cuda":
            # Until then `is_pinned()` is false, whatever the driver says.
            torch.cuda.init()
        if self.device:
            return
        self.pins_arenas = bool(self._pin_device and probe(driver=True)["devices"])
        self.pins = self.pins_arenas or self._accelerator not in (None, "mps")
        if not self.pins:
            warnings.warn(_NOT_ON_MPS if self._accelerator else _NO_ACCELERATOR, stacklevel=2)

    def attach(self, engine: _native.Engine) -> None:
        if self.device:
            engine.set_device(self.device)
        elif self.pins_arenas and self._pin_device:
            engine.set_pinning(self._pin_device)

    def stage(self, look_ahead: Any) -> "Stage":
        return Stage(self)

    def place_local(self, batch: Any) -> Any:
        if self.device:
            return replace_leaves(batch, lambda leaf: leaf.to(self.device))
        return self.pin(batch, True) if self.pins else batch

    def pin(self, batch: Any, pageable: bool) -> Any:
        """Calls the batch's own `pin_memory` methods, and has torch pin what is still pageable."""
        through_torch = pageable and self._accelerator is not None
        return replace_leaves(batch, lambda leaf: self.pin_leaf(leaf, through_torch))

    def pin_leaf(self, leaf: Any, through_torch: bool = True) -> Any:
        if getattr(type(leaf), "pin_memory", None) is not torch.Tensor.pin_memory:
            return leaf.pin_memory()
        if not (through_torch and self._accelerator and leaf.is_cpu):
            return leaf
        if self._accelerator == "cuda" and self._pin_device:
            with torch.cuda.device(self._pin_device):
                return _pin_through_torch(leaf)
        return _pin_through_torch(leaf)


class Stage:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def place(self, taken: _native.Taken) -> Any:
        batch = unpack(taken.batch) if taken.is_packed else taken.batch
        if self._placement.pins and (taken.is_packed or taken.pageable):
            return self._placement.pin(batch, taken.pageable)
        return batch

    def close(self) -> None:
        pass


def _pin_through_torch(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or not tensor.is_contiguous():
        return tensor.pin_memory()
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_pinned():
        return tensor.pin_memory()
    pinned = torch.empty_like(tensor, pin_memory=True)
    # torch's own copy would occupy every core.
    ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return pinned


def replace_leaves(data: Any, replace: Callable[[Any], Any]) -> Any:
    """Replaces whatever has `pin_memory`, as far as torch looks. Containers keep their types."""
    if names := HOLDERS.get(type(data)):
        holder = copy.copy(data)
        for name in names:
            setattr(holder, name, replace_leaves(getattr(data, name), replace))
        return holder
    if hasattr(data, "pin_memory"):
        return replace(data)
    if isinstance(data, Mapping):
        old = dict(data.items())
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray | range):
        old = dict(enumerate(data))
    else:
        return data
    new = {key: replace_leaves(item, replace) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return data
    items = new if isinstance(data, Mapping) else list(new.values())
    cls: Any = type(data)
    try:
        if isinstance(data, MutableMapping | MutableSequence):
            clone = copy.copy(data)
            for key, item in new.items():
                clone[key] = item
            return clone
        return cls(*items) if hasattr(data, "_fields") else cls(items)
    except TypeError:
        return items
