"""Running a contender in a process of its own, and what that process and its workers use."""

import gc
import multiprocessing
import resource
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

Figures = dict[str, float]
Turn = Callable[[], Figures]
Rounds = dict[str, list[float]]
"""Each figure, in each round."""
Rates = dict[str, tuple[list[float], list[float]]]
"""By name, pinlane's rate in each round, and torch's."""

_SAMPLE_SECONDS, _PATIENCE_SECONDS = 0.02, 300


def shared_bytes() -> int:
    """The whole machine's, since a segment in flight is mapped by nobody."""
    return int(Path("/proc/meminfo").read_text().partition("Shmem:")[2].split()[0]) << 10


def take(turn: Turn) -> Figures:
    """Its figures, and the peak of shared memory as `shared`."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=lambda: writer.send(turn()))
    before = peak = shared_bytes()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Otherwise a collection in the child would copy every page of the imported modules.
    gc.freeze()
    process.start()
    try:
        while not reader.poll(_SAMPLE_SECONDS):
            peak = max(peak, shared_bytes())
            if (not process.is_alive() or time.monotonic() > deadline) and not reader.poll():
                raise RuntimeError(f"a turn failed or hung; its exit code is {process.exitcode}")
        figures: Figures = reader.recv()
        process.join(30)
    finally:
        process.kill()
        process.join()
    return {**figures, "shared": peak - before}


def interleave(turns: Mapping[str, Turn], rounds: int) -> dict[str, Rounds]:
    """Each contender once a round, starting with another each time."""
    names = list(turns)
    results: dict[str, Rounds] = {name: {} for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            for key, value in take(turns[name]).items():
                results[name].setdefault(key, []).append(value)
    return results


def _descendants() -> set[int]:
    return {child.pid for child in psutil.Process().children(recursive=True)}


def _cpu_seconds(pids: set[int]) -> float:
    seconds = 0.0
    for pid in pids:
        with suppress(OSError):
            # The clock that `clock_getcpuclockid` names: /proc counts only whole ticks.
            seconds += time.clock_gettime(~pid << 3 | 2)
    return seconds


class Stopwatch:
    """Wall time, and the CPU time of this process and its descendants, living or reaped."""

    def __init__(self) -> None:
        """Finds the descendants, which takes too long to do at the start."""
        self._pids = _descendants()
        self._started = self._read()

    def _read(self) -> tuple[float, float, float]:
        reaped, own = resource.getrusage(resource.RUSAGE_CHILDREN), time.process_time()
        tree = own + reaped.ru_utime + reaped.ru_stime + _cpu_seconds(self._pids)
        return time.perf_counter(), own, tree

    def restart(self) -> None:
        self._started = self._read()

    def stop(self) -> tuple[float, float, float]:
        """The seconds on the wall, of this process, and of the whole tree."""
        wall, own, tree = (
            now - then for now, then in zip(self._read(), self._started, strict=True)
        )
        return wall, own, tree + _cpu_seconds(_descendants() - self._pids)
