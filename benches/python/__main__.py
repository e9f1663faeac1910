"""pinlane's DataLoader beside its peers. Linux only; `scripts/bench python` installs and runs it.

The loaders take turns, each in a fresh process, so that a slow spell of the machine hits them all
alike. The consumer only takes batches. Those that end each turn are checked, outside the timing.
"""

import argparse
import os
import platform
from importlib.metadata import version
from multiprocessing import resource_tracker
from pathlib import Path

import caching
import chart
import diagnosis
import idle
import lists
import memory
import queues
import tables
import throughput
import torch
import trainers
import training
from cases import CASES
from loaders import OURS, STOCK, WORKERS

PARTS = [*CASES, "idle", "memory", "cache", "list", "training", "diagnosis", "queue", "trainers"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python benches/python", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {' '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each loader (default 3)")
    parser.add_argument("--seconds", type=float, default=1, help="timed in a turn (default 1)")
    parser.add_argument("--no-peers", action="store_true", help="only pinlane and torch's loader")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to draw the rates")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {' '.join(sorted(unknown))}")
    if arguments.rounds < 1 or not 0 < arguments.seconds < float("inf"):
        parser.error("--rounds and --seconds must be positive")
    arguments.parts = arguments.parts or PARTS
    if arguments.chart and (arguments.no_peers or not set(arguments.parts) & set(CASES)):
        parser.error("--chart needs a workload, and the peers")
    return arguments


def start_quiet_tracker() -> None:
    """SPDL's workers unregister each segment twice, and Python's tracker prints every time."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        resource_tracker.ensure_running()
    os.dup2(stderr, 2)
    os.close(stderr)


def main() -> None:
    arguments = parse_arguments()
    parts, rounds, seconds = arguments.parts, arguments.rounds, arguments.seconds
    torch.set_num_threads(1)
    start_quiet_tracker()
    # What a first use imports is then there in every turn.
    for loader in (OURS, STOCK):
        list(loader([0], num_workers=1))

    packages = ", ".join(f"{it} {version(it)}" for it in ("torch", "torchdata", "grain", "spdl"))
    print(
        f"\nPython {platform.python_version()}, {packages}; {len(os.sched_getaffinity(0))} cores."
    )
    print(f"{WORKERS} workers. Figures are the median (range) of {rounds} rounds.", flush=True)
    results = {
        name: throughput.compare(name, case, rounds, seconds, not arguments.no_peers)
        for name, case in CASES.items()
        if name in parts
    }
    if results:
        tables.show(results)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(results))
    if "idle" in parts:
        idle.compare(rounds, 1.5 * seconds)
    if "cache" in parts:
        caching.compare(rounds, seconds)
    if "list" in parts:
        lists.compare(rounds)
    if "memory" in parts:
        memory.compare(rounds)
    if "training" in parts:
        training.compare(rounds)
    if "diagnosis" in parts:
        diagnosis.compare(rounds, seconds)
    if "queue" in parts:
        queues.compare(rounds)
    if "trainers" in parts:
        trainers.compare(rounds)


if __name__ == "__main__":
    main()
