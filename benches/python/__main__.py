"""pinlane's DataLoader beside its peers. Linux only; `scripts/bench python` installs and runs it.

The loaders take turns, each in a fresh process, so that a slow spell of the machine hits them all
alike. The consumer only takes batches. Some of each turn's are checked, outside the timing.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from multiprocessing import resource_tracker, set_start_method
from pathlib import Path
from typing import Any

import chart
import jobs
import summary
import tables
import throughput
import torch
from cases import CASES
from loaders import OURS, STOCK, WORKERS
from turns import Rates

Run = Callable[[int, float], Rates | None]
"""It is given the rounds, and the seconds to time in a turn."""


def _compare(module: str, *arguments: Any) -> Any:
    """Only now is the module imported, so a part needs none of another's packages."""
    return import_module(module).compare(*arguments)


def _script(name: str) -> None:
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)


# The parts that the summary draws on come first. The slowest take fewer rounds.
IN_SUMMARY: dict[str, Run] = {
    "cache": partial(_compare, "caching"),
    "training": lambda rounds, _: _compare("training", rounds),
    "trainers": lambda rounds, _: _compare("trainers", rounds),
    "queue": lambda rounds, _: _compare("queues", rounds),
}
AFTER_SUMMARY: dict[str, Run] = {
    "spawn": lambda rounds, _: _compare("startup", max(rounds - 1, 1)),
    "epochs": lambda rounds, _: _compare("epochs", max(rounds // 3, 1)),
    "diagnosis": partial(_compare, "diagnosis"),
    "list": lambda rounds, _: _compare("lists", rounds),
    "idle": lambda rounds, seconds: _compare("idle", rounds, 1.5 * seconds),
    "memory": lambda rounds, _: _compare("memory", max(rounds // 3, 1)),
}
ON_A_GPU: dict[str, Run] = {
    "pinned": lambda *_: _script("pinned"),
    "resnet": lambda *_: _script("resnet"),
}
PARTS = [*jobs.JOBS, *CASES, *IN_SUMMARY, *AFTER_SUMMARY, *ON_A_GPU]
# PyG does not import on the newest torch, so `scripts/bench` runs it on the oldest.
USUAL_PARTS = [it for it in PARTS if it not in ("pyg", *ON_A_GPU)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python benches/python", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {' '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each loader (default 3)")
    parser.add_argument("--seconds", type=float, default=0.6, help="timed in a turn (default 0.6)")
    parser.add_argument("--no-peers", action="store_true", help="only pinlane and torch's loader")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to draw the summary")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {' '.join(sorted(unknown))}. There are: {' '.join(PARTS)}")
    if arguments.rounds < 1 or not 0 < arguments.seconds < float("inf"):
        parser.error("--rounds and --seconds must be positive")
    arguments.parts = arguments.parts or USUAL_PARTS
    return arguments


def start_quiet_tracker() -> None:
    """SPDL's workers unregister each segment twice, and Python's tracker prints every time."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        resource_tracker.ensure_running()
    os.dup2(stderr, 2)
    os.close(stderr)


def compare_workloads(names: list[str], with_peers: bool, rounds: int, seconds: float) -> Rates:
    if with_peers:
        print(", ".join(f"{it} {version(it)}" for it in ("torchdata", "grain", "spdl")))
    compare = partial(throughput.compare, rounds=rounds, seconds=seconds, with_peers=with_peers)
    return tables.show((name, compare(CASES[name])) for name in names)


def main() -> None:
    arguments = parse_arguments()
    set_start_method("fork")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    start_quiet_tracker()
    # What a first use imports is then there in every turn.
    for loader in (OURS, STOCK):
        list(loader([0], num_workers=1))
    cores = len(os.sched_getaffinity(0))
    print(f"\nPython {platform.python_version()}, torch {version('torch')}; {cores} cores.")
    print(f"{WORKERS} workers. Figures are the median (range) of {arguments.rounds} rounds.")

    rates: Rates = {}
    failed = []

    def run(name: str, part: Run) -> None:
        """A part that fails does not cost the others their results."""
        started = time.monotonic()
        sys.stdout.flush()
        try:
            rates.update(part(arguments.rounds, arguments.seconds) or {})
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)

    def chosen(parts: dict[str, Any]) -> list[str]:
        return [name for name in parts if name in arguments.parts]

    if names := chosen(jobs.JOBS):
        run("the jobs", partial(jobs.compare, names))
    if names := chosen(CASES):
        run("the workloads", partial(compare_workloads, names, not arguments.no_peers))
    for name in chosen(IN_SUMMARY):
        run(name, IN_SUMMARY[name])
    if arguments.chart:
        summary.show(rates)
        arguments.chart.write_text(chart.draw(summary.lines(rates)))
    for name in chosen(rest := AFTER_SUMMARY | ON_A_GPU):
        run(name, rest[name])
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
