"""A loader's engines. Each owns arenas, which stay warm from one iterator to the next."""

import os
from typing import Any

from .. import _native
from ._messages import Plan
from ._profiling.profile import Profile

_SUMS = (
    "respawns",
    "right_guesses",
    "wrong_guesses",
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
        self.counters = _native.Counters()
        self.profile = Profile(self.counters)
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

    def discard_guesses(self) -> None:
        for engine in self._engines:
            engine.discard_guess()

    def stats(self) -> dict[str, Any]:
        readings = [engine.stats() for engine in self._engines]
        stats = self.counters.read() | {key: sum(it[key] for it in readings) for key in _SUMS}
        busiest = max(readings, key=lambda reading: reading["batches"], default={})
        stats["bottleneck"] = stats["bottleneck"] if readings else None
        stats["route_reason"] = busiest.get("route_reason", "no batch has passed through a channel")
        return stats
