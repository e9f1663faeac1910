"""Where batches arrive: in pageable memory, pinned, or on a device.

The loader's engine records no fence. Whatever it delivers in registered or device memory is either
copied into torch's memory here, or handed out under the guard of a `FenceQueue`.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .. import _native, _packing
from .._streams import stream_handle
from . import _accelerator, _fences
from ._containers import replace_pinnable, replace_plain
from ._stage import Stage
from ._transfer import Transfer, upload_local

if TYPE_CHECKING:
    from ._session import Options

_T = TypeVar("_T")
_NO_ACCELERATOR = (
    "'pin_memory' argument is set as true but no accelerator is found, "
    "then device pinned memory won't be used."
)
_NOT_ON_MPS = (
    "'pin_memory' argument is set as true but not supported on MPS now, "
    "device pinned memory won't be used."
)
# How much dropped memory may wait for fences before batches are copied instead. A healthy
# training loop runs a few steps ahead of its device.
_BACKLOG_BATCHES, _BACKLOG_BYTES = 4, 1 << 20


def check_options(options: "Options") -> None:
    target = _parse_device(options.device)
    stream_handle(options.fence_stream)
    if options.route not in (None, "mapped"):
        raise ValueError(f"route must be 'mapped' or None, not {options.route!r}")
    if options.route and not (target and target.type == "cuda"):
        raise ValueError(f"route='mapped' needs a CUDA device, not device={options.device!r}")


def _parse_device(device: Any) -> torch.device | None:
    """The `device` option. The host is `None`."""
    if device is None:
        return None
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type == "meta":
        raise ValueError(f"device must be the host or an accelerator, not {device!r}")
    return None if parsed.type == "cpu" else parsed


class Placement:
    """Fixes the device when it is made, and leaves the driver alone until `settle`."""

    def __init__(self, options: "Options", pin_memory_device: str) -> None:
        self._options, self._pin_memory_device = options, pin_memory_device
        target = _parse_device(options.device)
        self._target = _accelerator.numbered(target) if target else None
        self.device = str(self._target) if self._target else None
        is_torchs = isinstance(options.fence_stream, torch.Stream)
        named = pin_memory_device or (options.fence_stream.device if is_torchs else None)
        self._pin_device = self._target or _accelerator.numbered(torch.device(named or "cuda"))
        self._pins = self._is_open = self._registers = self._has_met_registered = False
        self._torch_pins_for: str | None = None
        self._fences: _fences.FenceQueue | None = None
        """Absent if the arena is never handed out."""
        self._obstacle: str | None = None
        """Why the arena is not handed out now. The consumer sets it, and the stage reads it."""
        self._backlog_limit = _BACKLOG_BYTES
        self._copied, self._copy_reason = 0, ""

    def settle(self, pin_memory: bool, has_workers: bool = True) -> None:
        """Initialises the driver if it is needed, so call it once the workers have been forked."""
        if (pin_memory or self._target) and not self._is_open:
            self._open()
            self._is_open = True
        self._pins = pin_memory and not self._target
        if self._fences:
            self._obstacle = self._fences.obstacle(self._backlog_limit)
        if self._pins and not (self._torch_pins_for or (self._registers and has_workers)):
            self._pins, is_mps = False, self._pin_device.type == "mps"
            warnings.warn(_NOT_ON_MPS if is_mps else _NO_ACCELERATOR, stacklevel=2)

    def _open(self) -> None:
        kind = _accelerator.available(self.device or self._pin_memory_device)
        self._torch_pins_for = None if kind == "mps" else kind
        if self._target:
            _check_present(self._target)
        elif kind and kind != self._pin_device.type:
            self._pin_device = _accelerator.numbered(torch.device(kind))
        if kind == "cuda":
            # Until then `is_pinned()` is false, whatever the driver says.
            torch.cuda.init()
        elif not (kind or torch.version.cuda or self._options.fence_stream is not None):
            # The GPU, if there is one, is another framework's, whose captures cannot be seen.
            self._obstacle = "this build of torch has no accelerator to pin for"
            return
        fencer = _accelerator.open_fencer(self._pin_device)
        if isinstance(fencer, str):
            self._obstacle = fencer
            return
        self._obstacle = self._lasting_obstacle(fencer)
        if self._obstacle is None and (not self._target or self._options.route == "mapped"):
            stream = self._options.fence_stream
            self._fences = _fences.queue_for(fencer, str(self._pin_device), stream)
        self._registers = bool(self._target or self._fences)

    def _lasting_obstacle(self, fencer: _native.Fencer) -> str | None:
        if self._options.memory_limit is not None:
            return "under a memory_limit, workers would have to wait for device work"
        if self._options.fence_stream is None and not fencer.has_context_fence():
            return "a driver before CUDA 12.5 cannot fence every stream: name a fence_stream"
        return None

    def attach(self, engine: _native.Engine) -> None:
        engine.set_caller_fences()
        if self._options.route == "mapped" and self._fences:
            engine.set_mapped(str(self._pin_device))
        elif self._registers and (self._pins or self._target):
            engine.set_pinning(str(self._pin_device))

    def stage(self, look_ahead: Callable[[int], _native.Taken | None]) -> Stage:
        """What places the batches that workers make in one epoch."""
        # torch fixes a thread's number of threads at first use, and would now give it the stage's.
        torch.get_num_threads()
        uploads = self._target and _accelerator.has_streams(self._target)
        return Stage(self, look_ahead if self._pins or uploads else None)

    def is_needed_for(self, taken: _native.Taken) -> bool:
        # The engine registers arenas by itself for a worker's device tensors, and another loader
        # that shares the pool may have asked it to.
        self._has_met_registered |= taken.on_device or not taken.pageable
        return bool(self._pins or self._target or self._has_met_registered)

    def prepare_thread(self) -> None:
        """Sets up the calling thread as torch sets up its pinning thread."""
        # The setting belongs to this thread. Without it a copy would occupy every core.
        torch.set_num_threads(1)
        if self._torch_pins_for:
            getattr(torch, self._pin_device.type).set_device(self._pin_device)

    def start(self, taken: _native.Taken) -> Transfer:
        """Starts to place a worker's batch. `taken` stays as it is, so this can be repeated."""
        return self._beside_captures(lambda: self._start(taken))

    def _beside_captures(self, action: Callable[[], _T]) -> _T:
        return _accelerator.beside_captures(self._pin_device, action) if self._is_open else action()

    def _start(self, taken: _native.Taken) -> Transfer:
        transfer, obstacle = Transfer(taken.is_packed), self._obstacle
        # Code that copies from a NumPy array takes it for pageable, and drops it at once.
        numpy = sys.modules.get("numpy") if self._registers or self._has_met_registered else None

        def move(leaf: Any, is_tensor: bool = True) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self._move(leaf, transfer, obstacle) if is_tensor else _pageable(leaf)
            return leaf.copy("K") if numpy and isinstance(leaf, numpy.ndarray) else leaf

        with transfer.uploads:
            walk = _packing.replace_leaves if taken.is_packed else replace_plain
            transfer.value = walk(taken.batch, move)
        if taken.is_packed and self._pins and not transfer.on_device:
            transfer.value, transfer.is_packed = self._pin(_packing.unpack(transfer.value)), False
        return transfer

    def _move(self, tensor: torch.Tensor, transfer: Transfer, obstacle: str | None) -> torch.Tensor:
        is_mapped = tensor.is_cuda and self._options.route == "mapped"
        is_registered = _is_registered(tensor)
        if is_mapped or (is_registered and self._pins and tensor.is_cpu):
            if self._fences and obstacle is None and tensor.numel():
                transfer.in_arena.append(tensor)
                return tensor
            transfer.copy_reason = obstacle if tensor.numel() else transfer.copy_reason
        if self._target or not tensor.is_cpu:
            return transfer.copy_to(self._target or tensor.device, tensor)
        is_pinning = self._pins and self._torch_pins_for is not None
        if is_registered:
            return torch.empty_like(tensor, pin_memory=is_pinning).copy_(tensor)
        if is_pinning:
            transfer.copy_reason = obstacle or "the arena is not registered"
        return self._pin_leaf(tensor) if is_pinning else tensor

    def hand_over(self, transfer: Transfer) -> Any:
        """The batch for user code, on the thread that asked for it. This can be repeated."""
        if fences := self._fences:
            for tensor in transfer.in_arena:
                fences.guard(tensor)
            size = sum(map(_fences.weight, transfer.in_arena))
            self._backlog_limit = max(self._backlog_limit, _BACKLOG_BATCHES * size)
            _fences.advance()
            self._obstacle = fences.obstacle(self._backlog_limit)
        batch = transfer.finish()
        if transfer.is_packed and self._pins:
            batch = self._pin(batch)
        reason, transfer.copy_reason = transfer.copy_reason, None
        if reason:
            self._copied, self._copy_reason = self._copied + 1, reason
        return batch

    def place_local(self, batch: Any) -> Any:
        """Places a batch that was made in this process. This can be repeated."""
        if target := self._target:
            return self._beside_captures(lambda: upload_local(batch, target))
        if not self._pins:
            return batch
        is_cuda = self._pin_device.type == "cuda"
        with torch.cuda.device(self._pin_device) if is_cuda else nullcontext():
            return self._beside_captures(lambda: self._pin(batch))

    def _pin(self, batch: Any) -> Any:
        """Calls the batch's own `pin_memory` methods, and has torch pin what is still pageable."""
        return replace_pinnable(batch, self._pin_leaf)

    def _pin_leaf(self, leaf: Any) -> Any:
        if getattr(type(leaf), "pin_memory", None) is not torch.Tensor.pin_memory:
            return leaf.pin_memory()
        kind = self._torch_pins_for
        return _accelerator.pin(leaf, kind) if kind and leaf.is_cpu else leaf

    def amend_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        routes, reason = Counter(stats["routes"]), stats["route_reason"]
        if self._target and "shared" in routes:
            routes["staged"] += routes.pop("shared")
        if self._copied:
            copies = f"batches are copied into torch's memory: {self._copy_reason}"
            reason = f"{reason}; {copies}" if self._registers else copies
        elif self._obstacle and (self._options.route or not self._registers):
            reason = self._obstacle
        return stats | {"routes": routes, "route_reason": reason, "copied": self._copied}


def _check_present(device: torch.device) -> None:
    count = _accelerator.device_count(device.type)
    if device.index >= count:
        raise _native.Error(
            f"there is no {device}: torch {torch.__version__} sees {count} "
            f"{device.type.upper()} device(s). Choose another device, or leave out "
            "the option (device= in Python, --device for pinlane run)"
        )


def _is_registered(tensor: torch.Tensor) -> bool:
    block = _accelerator.block_of(tensor)
    return block is not None and block.is_pinned


def _pageable(leaf: torch.Tensor) -> torch.Tensor:
    """A NumPy array's bytes, out of any memory that a device could read late."""
    return leaf if leaf.is_cpu and not _is_registered(leaf) else leaf.to("cpu", copy=True)
