"""Medians with their spread, as Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import median


def short(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def spread(values: Sequence[float], unit: float = 1) -> str:
    low, middle, high = (short(pick(values) / unit) for pick in (min, median, max))
    return f"{middle} ({low}-{high})"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def gain(ours: Sequence[float], theirs: Sequence[float], target: float) -> list[str]:
    """The ratio of the medians, and whether it meets the target."""
    ratio = median(ours) / median(theirs)
    is_level = ratio < target == 1 and max(ours) >= min(theirs)
    return [
        f"{short(ratio)}x",
        "level, within the spread" if is_level else verdict(ratio >= target),
    ]


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    rule = "|---|" + "--:|" * (len(columns) - 1)
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{rule}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
