"""A loader's engines. Each owns arenas, which stay warm from one iterator to the next."""

import os
from collections import Counter
from typing import Any

from .. import _native
from ._messages import Plan

_DELIVERY = ("routes", "batches", "bytes", "waits", "wait_seconds")
_OTHER_SUMS = (
    "busy_seconds",
    "respawns",
    "downloaded",
    "arenas",
    "arena_bytes",
    "peak_arena_bytes",
    "held_bytes",
    "pinned_bytes",
    "device_bytes",
)


class Pool:
    """Usually one engine; one more for each iterator that runs beside another."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.pid = os.getpid()
        self.totals: dict[str, Any] = dict.fromkeys(_DELIVERY + _OTHER_SUMS, 0)
        """Added to the engines' counters: what did not pass through one, less what was dropped."""
        self.totals.update(routes=Counter(), wait_seconds=0.0, busy_seconds=0.0)
        self._dropped_routes: Counter[str] = Counter()
        self._options = options
        self._engines: list[_native.Engine] = []
        self._idle: list[_native.Engine] = []

    def take(self, plan: Plan) -> _native.Engine:
        try:
            engine = self._idle.pop()
        except IndexError:
            engine = _native.Engine(self._options, plan)
            self._engines.append(engine)
        else:
            engine.restart(plan)
        return engine

    def give_back(self, engine: _native.Engine) -> None:
        self._idle.append(engine)

    def discount(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        """Leaves out what an engine delivered between two of its readings."""
        self._dropped_routes += after["routes"] - before["routes"]
        for key in _DELIVERY[1:]:
            self.totals[key] -= after[key] - before[key]

    def stats(self) -> dict[str, Any]:
        readings = [engine.stats() for engine in self._engines]
        stats = dict(self.totals)
        for reading in readings:
            for key in self.totals:
                stats[key] = stats[key] + reading[key]
        stats["routes"] = stats["routes"] - self._dropped_routes
        busiest = max(readings, key=lambda reading: reading["batches"], default={})
        stats["bottleneck"] = busiest.get("bottleneck")
        stats["route_reason"] = busiest.get("route_reason", "no batch has passed through a channel")
        return stats
