"""A channel inside the consumer, which brings pinning and upload to a loader without workers."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._packing import Packer, unpack
from ._messages import PACKED, WAITING, Plan, Position
from ._placement import Placement, replace_leaves
from ._pool import Pool

DECLINED = object()


class Loopback:
    def __init__(self, pool: Pool, placement: Placement) -> None:
        self._pool, self._placement = pool, placement
        self._engine = engine = pool.take(Plan(1, 1, False, True))
        try:
            placement.attach(engine)
            self._link = _native.Worker(engine.address(0), engine)
        except BaseException:
            pool.give_back(engine)
            raise
        self._has_order = False
        self._is_in_step = False

    def close(self) -> None:
        self._engine.dismiss()
        self._link.close()
        self._engine.drain()
        self._pool.give_back(self._engine)

    def _carry(self, send: Callable[[], bool | None]) -> tuple[Any, bool]:
        """The batch that `send` replies with, and whether it is pageable. `send` may decline."""
        engine = self._engine
        # An exception may leave an order or a batch on its way. A new epoch drops both.
        was_in_step, self._is_in_step = self._is_in_step, False
        if not was_in_step:
            engine.begin_epoch(0, b"", Position())
        if not (was_in_step and self._has_order):
            engine.submit(b"")
            while not engine.has_joined(0):
                engine.next()
            while (work := self._link.next()) and work[0] is None:
                pass
        self._has_order = send() is False
        batch: Any = DECLINED
        step, pageable = WAITING, False
        while step == WAITING and not self._has_order:
            step, batch, pageable = engine.next()
        if step > PACKED and not self._has_order:
            raise _native.Error(f"the loader's own channel has failed: {batch}")
        self._is_in_step = True
        return (unpack(batch) if step == PACKED else batch), pageable

    def _carry_packed(self, obj: Any) -> tuple[Any, bool]:
        packer = Packer(exact=True, device=self._placement.device)
        return self._carry(lambda: self._link.reply([obj], packer))

    def collate(self, samples: Any) -> Any:
        """The default collation, or `DECLINED` if it takes torch."""
        batch, pageable = self._carry(lambda: self._link.reply_collated(samples))
        return self._placement.pin(batch, True) if pageable and self._placement.pins else batch

    def place(self, batch: Any) -> Any:
        """Pinning moves only the tensors, since a batch made here need not be picklable."""
        if self._placement.device:
            return self._carry_packed(batch)[0]
        tensors: dict[int, torch.Tensor] = {}

        def collect(leaf: Any) -> Any:
            if type(leaf) is torch.Tensor and leaf.is_cpu and not leaf.requires_grad:
                tensors[id(leaf)] = leaf
            return leaf

        def pin(leaf: Any) -> Any:
            is_moved = id(leaf) in moved
            return self._placement.pin_leaf(moved.get(id(leaf), leaf), pageable or not is_moved)

        replace_leaves(batch, collect)
        moved, pageable = self._carry_packed(tensors)
        return replace_leaves(batch, pin)
