"""What `loader.report()` returns."""

import textwrap
from dataclasses import dataclass, field

from .advice import Cure


@dataclass(frozen=True)
class Report:
    """Where a loader's time went, and what would help. Print it, or read its fields."""

    name: str
    """The loader's class and its dataset's."""
    on_torch: str | None = None
    """Why the loader stayed on torch. Nothing else is then known."""
    place: str = ""
    """The file and line at which the program first iterated over the loader."""
    loaders: int = 1
    """How many loaders of that place and the same settings are added up here."""
    batches: int = 0
    workers: int = 0
    routes: dict[str, int] = field(default_factory=dict)
    """The batches that came through shared memory, by route."""
    wait_share: float = 0
    """The share of the loop's time in which training waited, from 0 to 1."""
    wait_seconds: float = 0
    start_seconds: float = 0
    """The part of `wait_seconds` that went to starting workers."""
    dataset_seconds: float = 0
    """Summed over the workers, like the next two."""
    collate_seconds: float = 0
    send_seconds: float = 0
    slowest: list[tuple[int | str, float]] = field(default_factory=list)
    """Indices with their seconds, the slowest first. An index that is no integer is text."""
    memory_growth: int | None = None
    """The most bytes of private memory that a worker has gained, if that was measured."""
    cure: Cure = "none"
    advice: str = ""

    def __str__(self) -> str:
        if self.on_torch:
            return f"{self.name} stayed on torch: {self.on_torch}"
        shared = f", {sum(self.routes.values())} through shared memory" if self.routes else ""
        workers = f"{self.workers or 'no'} worker{'s' * (self.workers != 1)}"
        starting = f", {_time(self.start_seconds)} of it for workers to start" * bool(self.workers)
        parts = {"the dataset": self.dataset_seconds}
        if self.send_seconds:
            parts |= {"collation": self.collate_seconds, "sending": self.send_seconds}
        else:
            parts["collation and sending" if self.workers else "collation"] = self.collate_seconds
        slowest = ", ".join(f"{index} ({_time(took)})" for index, took in self.slowest)
        growth = self.memory_growth
        rows = {
            "used at": self.place + f", by {self.loaders} loaders" * (self.loaders > 1),
            "waited": f"{self.wait_share:.0%} of the time: {_time(self.wait_seconds)}{starting}",
            "work": ", ".join(f"{_time(seconds)} in {part}" for part, seconds in parts.items()),
            "slowest": slowest and f"index {slowest}",
            "memory": "" if growth is None else f"a worker grew by up to {growth / 1e6:.0f} MB",
            "change": self.advice,
        }
        lines = [f"{self.name}: {self.batches} batches from {workers}{shared}"]
        for title, text in rows.items():
            lines += textwrap.wrap(
                text,
                100,
                initial_indent=f"  {title:9}",
                subsequent_indent=" " * 11,
                break_long_words=False,
                break_on_hyphens=False,
            )
        return "\n".join(lines)


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.{2 * (seconds < 0.01)}f} ms"
