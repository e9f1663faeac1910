"""Four trainers that read the same `jpeg` batches, beside one that has a loader to itself."""

import logging
import math
import multiprocessing
import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import psutil
import turns
from loaders import OURS, STOCK, WORKERS
from report import spread, table, verdict
from workloads import Jpeg

import pinlane.torch

_TRAINERS, _WARM_UP, _BATCHES, _TARGET = 4, 8, 48, 1.15
_PATIENCE_SECONDS = 90

Join = Callable[[], Iterable[Any]]
"""Gives a trainer its loader."""


def _start(function: Callable[[], object]) -> None:
    multiprocessing.get_context("fork").Process(target=function).start()


def _alone(dataset: Jpeg) -> Join:
    return lambda: OURS(dataset, dataset.batch_size, num_workers=WORKERS)


def _each_its_own(dataset: Jpeg) -> Join:
    return lambda: STOCK(dataset, dataset.batch_size, num_workers=WORKERS)


def _served(dataset: Jpeg) -> Join:
    name = f"bench-{os.getpid()}"
    _start(lambda: pinlane.torch.serve(_alone(dataset)(), name, _TRAINERS))
    return lambda: pinlane.torch.SharedLoader(name)


def _tensorsocket(dataset: Jpeg) -> Join:
    from tensorsocket import consumer, producer

    # Its import turns on every library's debug log, and it would listen on every interface.
    logging.getLogger().setLevel(logging.WARNING)
    producer.LOCALHOST = consumer.LOCALHOST = "tcp://127.0.0.1"
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        port, ack_port, *hearts = (server.getsockname()[1] for server in servers)
    ports = port, ack_port, tuple(hearts)

    def produce() -> None:
        loader = STOCK(dataset, dataset.batch_size, num_workers=WORKERS)
        # Without a GPU it pickles a whole group of batches for each one, so the smallest group is
        # best. With groups of one its producer fails.
        source = producer.TensorProducer(loader, *ports, rubber_band_pct=0, producer_batch_size=2)
        # On busy cores a consumer can miss a heartbeat, and would be dropped for good.
        source.hb.handle_heart_failure = lambda _: None
        while len(source.hb.consumers) < _TRAINERS:
            source.heartbeat_thread.join(0.05)
        deque(source, 0)

    _start(produce)
    return lambda: consumer.TensorConsumer(*ports, batch_size=dataset.batch_size)


def _measure(
    set_up: Callable[[Jpeg], Join], trainers: int, dataset: Jpeg, count: int = _BATCHES
) -> turns.Figures:
    """This process is one of the trainers. They only take batches."""
    # TensorSocket's consumers wait for ever if its producer fails, or drops one that was slow.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_PATIENCE_SECONDS)
    try:
        join = set_up(dataset)
        for _ in range(trainers - 1):
            _start(lambda: deque(join(), 0))
        batches = iter(join())
        next(batches)
        watch = turns.Stopwatch()
        deque(islice(batches, _WARM_UP - 1), 0)
        watch.restart()
        last = deque(islice(batches, count), 1).pop()
        wall, _, tree = watch.stop()
        end = (_WARM_UP + count) * dataset.batch_size
        dataset.verify(last, range(end - dataset.batch_size, end))
    except KeyboardInterrupt:
        if set_up is not _tensorsocket:
            raise
        print("TensorSocket did not finish a turn.", flush=True)
        return {}
    finally:
        started = psutil.Process().children(recursive=True)
        # Stopped first, so that none of them reports another's death.
        for end_it in (psutil.Process.suspend, psutil.Process.kill):
            for process in started if trainers > 1 else ():
                with suppress(psutil.NoSuchProcess):
                    end_it(process)
    return {"cpu": 1000 * tree / count, "rate": count / wall}


def compare(rounds: int) -> turns.Rates:
    dataset = Jpeg("torch", 4 * (_WARM_UP + _BATCHES) * Jpeg.batch_size)
    contenders = {
        "pinlane, 1 trainer": partial(_measure, _alone, 1, dataset),
        f"pinlane, {_TRAINERS} trainers": partial(_measure, _served, _TRAINERS, dataset),
        f"TensorSocket, {_TRAINERS} trainers": partial(_measure, _tensorsocket, _TRAINERS, dataset),
        f"torch, {_TRAINERS} trainers with a loader each": partial(
            _measure, _each_its_own, _TRAINERS, dataset, _BATCHES // _TRAINERS
        ),
    }
    results = turns.interleave(contenders, rounds)
    alone, ours, theirs, _ = (median(it.get("cpu", [math.nan])) for it in results.values())
    rows = [
        [name, spread(it["rate"]), spread(it["cpu"]), f"{median(it['cpu']) / alone:.2f}"]
        for name, it in results.items()
        if "cpu" in it
    ]
    columns = ["loader", "batches/s for each", "CPU ms a batch, in all", "of one loader"]
    table("Trainers that share one `jpeg` loader", columns, rows)
    print(f"\nAt most {_TARGET}x the CPU of one loader: {verdict(ours <= _TARGET * alone)}.")
    lead = "SKIPPED, it finished no turn" if math.isnan(theirs) else verdict(ours < theirs)
    print(f"Less CPU than TensorSocket: {lead}.", flush=True)
    _, shared, _, apart = (it.get("rate", []) for it in results.values())
    return {"trainers": (shared, apart)}
