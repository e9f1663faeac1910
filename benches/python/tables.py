"""The tables of rates and costs, with each target beside what was reached."""

from collections.abc import Iterable
from statistics import median

from cases import CASES
from report import gain, short, spread, table, verdict
from throughput import PINLANE, TORCH, Result
from turns import Rates

_MIB = 1 << 20


def best_peer(result: Result) -> str | None:
    """The fastest besides pinlane and torch's loader with workers."""
    others = [name for name in result.rounds if name not in (PINLANE, TORCH)]
    return max(others, key=lambda name: median(result.rounds[name]["rate"]), default=None)


def _ratio(result: Result, figure: str, other: str = TORCH) -> float:
    return median(result.rounds[PINLANE][figure]) / median(result.rounds[other][figure])


def _rates(name: str, result: Result) -> list[str]:
    case, peer = CASES[name], best_peer(result)
    ours, theirs = (result.rounds[it]["rate"] for it in (PINLANE, TORCH))
    row = [name, spread(ours), spread(theirs), f"{case.target:g}x"]
    row += gain(ours, theirs, case.target)
    if not (peer and case.peer_target):
        return row + [""] * 5
    best = result.rounds[peer]["rate"]
    return [*row, peer, spread(best), f"{case.peer_target:g}x", *gain(ours, best, case.peer_target)]


def _cpu(name: str, result: Result) -> list[str]:
    return [name] + [
        " / ".join(short(1e6 * median(result.rounds[it][key])) for key in ("tree", "consumer"))
        if it
        else ""
        for it in (PINLANE, TORCH, best_peer(result))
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


def _show_trials(results: dict[str, Result]) -> None:
    trials = {name: it.trial for name, it in results.items() if it.trial}
    ways = dict.fromkeys(way for it in trials.values() for way in it)
    rows = ([way, *(short(it[way]) if way in it else "" for it in trials.values())] for way in ways)
    if trials:
        table("The other loaders, in one short turn each: batches/s", ["loader", *trials], rows)


def show(measured: Iterable[tuple[str, Result]]) -> Rates:
    """Prints each workload's rates as soon as they are there, and then the other tables."""
    results: dict[str, Result] = {}
    rates = ["workload", "pinlane", "torch", "target", "gain", ""]
    rates += ["best other", "its rate", "target", "gain", ""]
    table("Batches/s", rates, (_rates(name, results.setdefault(name, it)) for name, it in measured))
    _show_trials(results)
    cpu = ["workload", "pinlane", "torch", "best other"]
    costs = ["workload", "first batch: pinlane, ms", "torch", "at most 1.25x"]
    costs += ["peak shared: pinlane, MiB", "torch", "at most 1.25x + 16"]
    for title, columns, row in (
        ("CPU per batch, us: whole tree / consumer", cpu, _cpu),
        ("The first batch, and shared memory", costs, _start_and_memory),
    ):
        table(title, columns, (row(*it) for it in results.items()))
    for name, result in results.items():
        if CASES[name].target == 1:
            share = _ratio(result, "consumer")
            print(f"\nOn {name} the consumer takes {share:.3f} of the CPU that torch's does.")
            print(f"The target is under 0.1: {verdict(share < 0.1)}.")
    return {
        name: (it.rounds[PINLANE]["rate"], it.rounds[TORCH]["rate"]) for name, it in results.items()
    }
