"""The tables of rates and costs, with each target beside what was reached."""

from statistics import median

from cases import CASES
from report import short, spread, table, verdict
from throughput import PINLANE, TORCH, Result

_MIB = 1 << 20


def best_peer(result: Result) -> str | None:
    """The fastest besides pinlane and torch's loader with workers."""
    others = [name for name in result.rounds if name not in (PINLANE, TORCH)]
    return max(others, key=lambda name: median(result.rounds[name]["rate"]), default=None)


def _ratio(result: Result, figure: str, other: str = TORCH) -> float:
    return median(result.rounds[PINLANE][figure]) / median(result.rounds[other][figure])


def _gain(result: Result, other: str, target: float, level_will_do: bool) -> list[str]:
    gain = _ratio(result, "rate", other)
    overlaps = max(result.rounds[PINLANE]["rate"]) >= min(result.rounds[other]["rate"])
    if level_will_do and gain < target and overlaps:
        return [f"{short(gain)}x", "level, within the spread"]
    return [f"{short(gain)}x", verdict(gain >= target)]


def _gains(name: str, result: Result) -> list[str]:
    target, peer = CASES[name].target, best_peer(result)
    row = [name, f"{target:g}x", *_gain(result, TORCH, target, target == 1)]
    return [*row, peer, *_gain(result, peer, 1, target == 1)] if peer else [*row, "", "", ""]


def _rates(name: str, result: Result) -> list[str]:
    return [name] + [
        f"{spread(rounds['rate'])} {result.ways.get(loader, '')}".strip()
        for loader, rounds in result.rounds.items()
    ]


def _cpu(name: str, result: Result) -> list[str]:
    return [name] + [
        " / ".join(short(1e6 * median(rounds[key])) for key in ("tree", "consumer"))
        for rounds in result.rounds.values()
    ]


def _start_and_memory(name: str, result: Result) -> list[str]:
    ours, theirs = result.rounds[PINLANE], result.rounds[TORCH]
    first, bound = _ratio(result, "first"), 1.25 * median(theirs["shared"]) + 16 * _MIB
    return [
        name,
        *(spread(it["first"], 1e-3) for it in (ours, theirs)),
        f"{short(first)}x, {verdict(first <= 1.25)}",
        *(spread(it["shared"], _MIB) for it in (ours, theirs)),
        f"{short(bound / _MIB)}, {verdict(median(ours['shared']) <= bound)}",
    ]


def show(results: dict[str, Result]) -> None:
    loaders = ["workload", *next(iter(results.values())).rounds]
    gains = ["workload", "target", "over torch", "", "best other", "over it", "ahead"]
    costs = ["workload", "first batch: pinlane, ms", "torch", "at most 1.25x"]
    costs += ["peak shared: pinlane, MiB", "torch", "at most 1.25x + 16"]
    for title, columns, row in (
        ("Batches/s, each peer in the fastest of its ways", loaders, _rates),
        ("Gains", gains, _gains),
        ("CPU per batch, us: whole tree / consumer", loaders, _cpu),
        ("The first batch, and shared memory", costs, _start_and_memory),
    ):
        table(title, columns, (row(*it) for it in results.items()))
    for name, result in results.items():
        if CASES[name].target == 1:
            share = _ratio(result, "consumer")
            print(f"\nOn {name} the consumer takes {share:.3f} of the CPU that torch's does.")
            print(f"The target is under 0.1: {verdict(share < 0.1)}.")
