"""How workers start and leave."""

import gc
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time

import pytest
import torch
from sources import Counter, Made
from support import eventually, in_fork, is_running, on_linux

import pinlane
from pinlane.torch import DataLoader


@on_linux
def test_slow_exit_handlers_complete(tmp_path):
    def flush(worker):
        with open(tmp_path / str(worker), "w") as file:
            time.sleep(2.5)
            file.write("complete")

    def register(worker):
        multiprocessing.util.Finalize(None, flush, (worker,), exitpriority=1)

    assert len(list(DataLoader(range(4), num_workers=2, worker_init_fn=register))) == 4
    assert [it.read_text() for it in tmp_path.iterdir()] == ["complete"] * 2


@on_linux
def test_workers_are_seen_to_end_where_sigchld_is_ignored():
    def read():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        assert len(list(DataLoader(range(4), num_workers=2))) == 4
        with pytest.raises(RuntimeError, match=r"exited unexpectedly, while making"):
            list(DataLoader(Made(4, os._exit), num_workers=1))
        return [it.name for it in multiprocessing.active_children()]

    assert in_fork(read) == []


class DoesNotUnpickle:
    def __reduce__(self):
        return int, ("no number",)


@on_linux
@pytest.mark.parametrize("make", [lambda index: int("no number"), lambda index: DoesNotUnpickle()])
def test_a_dropped_loaders_workers_end_at_once_after_a_caught_error(make):
    gc.disable()
    try:
        batches = iter(DataLoader(Made(9, make), None, num_workers=2, persistent_workers=True))
        pids = [worker.pid for worker in batches._workers]
        try:
            next(batches)
        except ValueError:
            del batches
        assert not any(map(is_running, pids))
    finally:
        gc.enable()


def test_a_raised_prefetch_factor_takes_effect():
    made = torch.zeros(60).share_memory_()
    loader = DataLoader(Made(60, lambda it: made[it].fill_(1).item()), None, num_workers=1)
    list(loader)
    loader.prefetch_factor = 30
    made.zero_()
    batches = iter(loader)
    next(batches)
    eventually(lambda: made.sum() == 31)


class Threads(multiprocessing.context.SpawnContext):
    """As the context of MONAI's `ThreadDataLoader`."""

    _name = "threads"
    Process = threading.Thread


def test_workers_may_be_threads():
    options = {"num_workers": 2, "multiprocessing_context": Threads()}
    assert torch.cat(list(DataLoader(range(20), 3, **options))).tolist() == list(range(20))

    class Sharded(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (10 * torch.utils.data.get_worker_info().id + it for it in range(3))

    assert list(DataLoader(Sharded(), None, **options)) == [0, 10, 1, 11, 2, 12]
    assert torch.utils.data.get_worker_info() is None
    with pytest.raises(ValueError, match=r'threads.*seeding="batch"'):
        iter(DataLoader(range(4), seeding="batch", **options))
    with pytest.raises(ValueError, match=r"threads.*its state"):
        iter(DataLoader(Counter(4), stateful=True, **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_workers": 1, "prefetch_factor": 2**70}, ValueError, "prefetch_factor.*at most"),
        ({"timeout": 1}, AssertionError, "timeout=1 needs workers"),
        ({"snapshot_every_n_steps": "often"}, TypeError, "snapshot_every_n_steps"),
        ({}, AttributeError, "stateful=True"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        loader = DataLoader(range(4), **options)
        iter(loader), loader.state_dict()


@pytest.mark.parametrize("option", [{"route": 0}, {"backing": 1}, {"stall_timeout": "1"}], ids=str)
def test_a_receivers_argument_of_the_wrong_type_is_named(name, option):
    [(key, value)] = option.items()
    with pytest.raises(TypeError, match=f"{key} must be a .*, not {value!r}"):
        pinlane.Receiver(name, **option)
