"""A loader's own options, and all that it keeps between iterators."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from .._channel import Backing, checked_count
from ._epochs import History
from ._placement import Placement, check_options
from ._pool import Pool
from ._profiling.report import Report
from ._state import Checkpoints

OnWorkerDeath = Literal["raise", "respawn"]
Seeding = Literal["worker", "batch"]


@dataclass(frozen=True)
class Options:
    """What `DataLoader` takes beyond torch's arguments."""

    device: Any = None
    memory_limit: int | None = None
    backing: Backing = "auto"
    on_worker_death: OnWorkerDeath = "raise"
    seeding: Seeding = "worker"
    stateful: bool = False
    fence_stream: Any = None
    route: Literal["mapped"] | None = None
    prefetch_epochs: bool = False

    def __post_init__(self) -> None:
        check_options(self)
        checked_count("memory_limit", self.memory_limit)
        choices = {"backing": Backing, "on_worker_death": OnWorkerDeath, "seeding": Seeding}
        for name, literal in choices.items():
            if (value := getattr(self, name)) not in get_args(literal):
                raise ValueError(f"{name} must be one of {get_args(literal)}, not {value!r}")
        if self.prefetch_epochs and self.seeding != "batch":
            raise ValueError(
                'prefetch_epochs needs seeding="batch", and workers with persistent_workers=True. '
                'Under seeding="worker", a wrong guess would use up their random numbers'
            )


class Session:
    """Serves any object with the attributes that torch's iterators read from a loader.

    A copy or a pickle has the same options, and starts afresh.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.history = History(options.stateful, options.seeding == "batch")
        self.checkpoints: Checkpoints | None = None
        self._pool: Pool | None = None
        self._placement: Placement | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.options,)

    @property
    def pool(self) -> Pool:
        """A forked child gets its own."""
        if self._pool is None or self._pool.pid != os.getpid():
            options = self.options
            self._pool = Pool({"memory_limit": options.memory_limit, "backing": options.backing})
            self._placement = None
        return self._pool

    def stats(self) -> dict[str, Any]:
        stats = self.pool.stats() | {"copied": 0}
        return self._placement.amend_stats(stats) if self._placement else stats

    def report(self) -> Report:
        return self.pool.profile.report()

    def sibling(self, **changes: Any) -> "Session":
        """For a loader that a framework makes from this one. They share arenas and counters."""
        session = Session(replace(self.options, **changes))
        session._pool = self.pool
        return session

    def placement(self, loader: Any) -> Placement:
        """Its device is the one that is current at the first call."""
        if self._placement is None:
            self._placement = Placement(self.options, getattr(loader, "pin_memory_device", ""))
        return self._placement
