"""`loader.report()`. benches/python/diagnosis.py shows that each cure also helps."""

import dataclasses
import sys
import threading
import time

import pytest
import torch
from sources import Counter, Made
from support import eventually

from pinlane.torch import DataLoader, reports
from pinlane.torch._profiling.advice import Facts, advise

# Two workers on two cores spend 10 s each on decoding, and training takes 2 s.
DECODING = Facts(
    batches=100,
    samples=3200,
    workers=2,
    prefetch=2,
    cores=2,
    waited=8,
    trained=2,
    starting=0.1,
    starts=1,
    dataset=19,
    collate=0.9,
    send=0.1,
    blocked=0,
    slowest_batch=0.3,
    memory_growth=10 << 20,
    large_list=None,
    can_cache=True,
    epoch_batches=100,
    iterators=1,
)
COPYING = {"large_list": "dataset.rows", "memory_growth": 300 << 20}
LIGHT = {"dataset": 0.001, "collate": 0.001, "send": 0}
ALONE = {"workers": 0, "waited": 20, "starting": 0, "starts": 0}


@pytest.mark.parametrize(
    ("changes", "cure", "phrase"),
    [
        ({}, "cache", "pinlane.torch.Cached"),
        ({"can_cache": False}, "none", "goes to the dataset"),
        ({"dataset": 1, "collate": 19}, "none", "collation"),
        ({"cores": 8}, "more_workers", "num_workers=8"),
        ({"cores": 64}, "more_workers", "num_workers=13"),
        ({"blocked": 18}, "more_workers", "mostly waits"),
        ({"workers": 0, "waited": 20}, "more_workers", "num_workers=2"),
        ({"workers": 0, "waited": 20, "cores": 1}, "cache", "Cached"),
        ({"dataset": 4, "slowest_batch": 1}, "prefetch", "prefetch_factor=21"),
        ({"waited": 0.5, "trained": 10}, "none", "hardly waits"),
        (LIGHT | ALONE, "none", "too little time"),
        (LIGHT | ALONE | {"collate": 0.04}, "none", "too little time"),
        (LIGHT | {"collate": 0.04, "waited": 0.03, "trained": 0.01}, "no_workers", "=0"),
        (LIGHT, "no_workers", "num_workers=0"),
        (LIGHT | {"collate": 0.1, "slowest_batch": 0.05}, "no_workers", "num_workers=0"),
        (LIGHT | {"waited": 0, "starting": 5}, "no_workers", "num_workers=0"),
        ({"waited": 0, "starting": 5}, "none", "for the workers to start"),
        (ALONE | {"blocked": 20, "epoch_batches": 2}, "more_workers", "num_workers=2."),
        (ALONE | {"blocked": 20, "iterators": 40}, "more_workers", "num_workers=5."),
        ({"blocked": 20, "epoch_batches": 2}, "none", "only 2 batches"),
        ({"starting": 30, "starts": 10, "loaders": 10}, "persistent_workers", "only once"),
        ({"starting": 30, "starts": 10}, "persistent_workers", "10 times"),
        ({"starting": 30}, "cache", "Cached"),
        (COPYING | {"dataset": 0.1}, "shared_list", "dataset.rows in a pinlane.SharedList"),
        (COPYING | {"waited": 0}, "shared_list", "SharedList"),
        (COPYING, "cache", "Cached"),
        ({"batches": 0}, "none", "no batch"),
    ],
)
def test_the_cure_follows_from_the_facts(changes, cure, phrase):
    found, advice = advise(dataclasses.replace(DECODING, **changes))
    assert found == cure and phrase in advice, advice


class Sleepy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.6 if index == 7 else 0)
        return index


class InBatches(Sleepy):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


def slow_collate(samples):
    time.sleep(0.05)
    return torch.tensor(samples)


@pytest.mark.parametrize(
    ("dataset", "workers", "slowest"),
    [
        (Sleepy(), 0, 7),
        (Sleepy(), 1, 7),
        (torch.utils.data.Subset(Sleepy(), range(11, -1, -1)), 1, 4),
        (InBatches(), 1, "[6, 7, 8]"),
    ],
)
def test_it_finds_the_slow_index_and_where_the_time_went(dataset, workers, slowest):
    loader = DataLoader(dataset, 3, num_workers=workers, collate_fn=slow_collate)
    assert loader.report().cure == "none"
    assert len(list(loader)) == 4
    report = loader.report()
    assert report.slowest[0][0] == slowest and report.slowest[0][1] >= 0.6
    assert report.dataset_seconds >= 0.6 and report.collate_seconds >= 0.2
    assert (report.batches, report.send_seconds > 0) == (4, workers > 0)
    assert 0 < report.wait_share <= 1 and f"index {slowest} (" in str(report)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["dataset", "collate"])
@pytest.mark.parametrize("slow", [range(900, 950), range(300, 999, 90), [1499]], ids=str)
def test_slow_batches_among_quick_ones_are_counted(slow, part, workers):
    def visit(index, place):
        time.sleep(0.5 / len(slow)) if index in slow and place == part else None
        return index

    dataset = Made(1500, lambda index: visit(index, "dataset"))
    options = {"num_workers": workers, "collate_fn": lambda index: visit(index, "collate")}
    loader, started = DataLoader(dataset, None, **options), time.perf_counter()
    list(loader)
    # A worker writes a batch's figures after sending it, and may hold back 0.1 s of quick ones.
    eventually(lambda: getattr(loader.report(), f"{part}_seconds") > 0.39)
    report, elapsed = loader.report(), time.perf_counter() - started
    assert report.dataset_seconds + report.collate_seconds < elapsed + 0.2
    assert part == "collate" or len(slow) > 1 or 1499 in dict(report.slowest)


@pytest.mark.parametrize("workers", [0, 1])
def test_rare_samples_that_sleep_are_not_taken_for_computing(workers):
    dataset = Made(1500, lambda index: time.sleep(0.06) if index % 100 == 99 else None)
    loader = DataLoader(dataset, None, num_workers=workers)
    list(loader)
    assert loader._pinlane.pool.profile._sum().totals.blocked > 0.5


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_end_is_not_counted_as_a_batch(workers):
    stream = Counter(1, lambda index: time.sleep(0.2) or index)
    loader = DataLoader(stream, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(3):
        list(loader)
    eventually(lambda: loader.report().dataset_seconds >= 0.6)


def test_the_figures_of_earlier_epochs_are_kept():
    loader = DataLoader(range(4), 2, num_workers=1, collate_fn=slow_collate)
    for _ in range(3):
        list(loader)
    assert loader.report().batches == 6 and loader.report().collate_seconds >= 6 * 0.05


def test_loaders_that_are_rebuilt_at_one_place_have_one_report():
    for length in (4, 4, 4, 6):
        line, _ = sys._getframe().f_lineno, list(DataLoader(range(length), 2))
    rebuilt, other = reports()[-2:]
    assert (rebuilt.loaders, rebuilt.batches, other.loaders, other.batches) == (3, 6, 1, 3)
    assert f"{__file__}:{line}," in str(rebuilt)


class Rows(torch.utils.data.Dataset):
    """Each sample touches all of the rows, as an epoch of a real dataset does."""

    def __init__(self):
        self.rows = [bytes(1000) + b"%d" % number for number in range(80_000)]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return sum(map(len, self.rows))


def collate_after_a_while(samples):
    time.sleep(0.3)
    return samples


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells private memory")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_it_measures_a_workers_copy_of_a_list(context):
    loader = DataLoader(
        Rows(), num_workers=1, collate_fn=collate_after_a_while, multiprocessing_context=context
    )
    list(loader)
    assert loader.report().memory_growth > 70e6
    assert loader._pinlane.pool.profile._large_list == "dataset.rows"


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.wait_for_ever() if index else index

    def wait_for_ever(self):
        threading.Event().wait()


@pytest.mark.skipif(sys.platform == "win32", reason="the stack is asked for by a signal")
def test_a_timeout_shows_where_the_worker_is_stuck():
    batches = iter(DataLoader(Stuck(), num_workers=1, timeout=0.5, multiprocessing_context="fork"))
    # On a loaded machine the first timeouts may come before the worker has got that far.
    for _ in range(60):
        with pytest.raises(RuntimeError, match="timed out") as caught:
            list(batches)
        if "in wait_for_ever" in (message := str(caught.value)):
            break
    assert "in wait_for_ever" in message and f'File "{__file__}"' in message
    assert "_pytest" not in message
    batches._shutdown_workers(0)
