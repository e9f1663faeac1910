"""Every failure is raised by `next()`, and says what happened."""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch
from sources import Counter, Gate, Killer, Made, Shards, augmented, filled, unchanged
from support import (
    START_METHODS,
    assert_same,
    command_for,
    eventually,
    in_new_process,
    is_running,
    on_linux,
)

import pinlane.torch
from pinlane.torch import DataLoader


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def local_error():
    class Local(LookupError):
        pass

    return Local("odd")


@pytest.mark.parametrize(
    ("make", "arrives_as"),
    [
        (lambda: KeyError("odd"), KeyError),
        (lambda: ValueError("odd", threading.Lock()), ValueError),
        (lambda: TwoArguments("odd", 2), TwoArguments),
        (local_error, LookupError),
    ],
)
def test_a_workers_exception_keeps_its_type_and_traceback(make, arrives_as):
    def fail_at_one(index):
        if index == 1:
            raise make()
        return index

    batches = iter(DataLoader(Made(3, fail_at_one), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(arrives_as) as caught:
        next(batches)
    # Python 3.10 has no notes, so there the worker's traceback may be the cause.
    shown = "".join(traceback.format_exception(caught.value))
    assert re.search(r"(?s)worker process 1.*Traceback.*fail_at_one.*odd", shown)
    del caught
    assert list(batches) == [2]


def test_a_failing_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker))


class RefusesToLoad:
    def __reduce__(self):
        return int, ("no number",)


def test_a_batch_that_does_not_pickle_raises_at_its_turn():
    batches = iter(DataLoader([0, threading.Lock(), RefusesToLoad(), 3], None, num_workers=1))
    assert next(batches) == 0
    with pytest.raises(TypeError, match="pickle"):
        next(batches)
    with pytest.raises(ValueError, match="no number"):
        next(batches)
    assert list(batches) == [3]


@pytest.mark.parametrize("method", START_METHODS)
def test_a_lambda_works_under_fork_and_is_named_otherwise(method):
    loader = DataLoader(
        range(2), 2, num_workers=1, multiprocessing_context=method, collate_fn=lambda it: it
    )
    if method == "fork":
        assert list(loader) == [[0, 1]]
    else:
        with pytest.raises(Exception, match="collate_fn must be picklable"):
            iter(loader)


def segfault():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


DEATHS = {
    r"signal 9 \(SIGKILL\)": lambda: os.kill(os.getpid(), signal.SIGKILL),
    r"signal 11 \(SIGSEGV\)": segfault,
    "exit code 3": lambda: os._exit(3),
    "exit code 0": lambda: sys.exit(0),
}


@on_linux
@pytest.mark.parametrize("how", DEATHS)
def test_a_death_halfway_through_a_batch_is_raised_by_next(how, tmp_path):
    def collate_fn(indices):
        batch = pinlane.torch.empty(len(indices), dtype=torch.int64)
        for at, index in enumerate(indices):
            if index == 37 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                DEATHS[how]()
            batch[at] = index
        return batch

    loader = DataLoader(range(60), 4, num_workers=2, collate_fn=collate_fn, persistent_workers=True)
    batches = iter(loader)
    seen = [next(batches) for _ in range(7)]
    # The user's step goes on undisturbed.
    eventually(lambda: not is_running(batches._workers[1].pid))
    message = rf"worker 1 \(pid \d+\) exited.*{how}.*indices \[36, 37, 38, 39\]"
    with pytest.raises(RuntimeError, match=message):
        seen.extend(batches)
    # The other worker's batches come first only if they were ready.
    assert torch.cat(seen).tolist() in (list(range(32)), list(range(36)))
    with pytest.raises(RuntimeError, match=message):
        next(batches)
    assert torch.cat(list(loader)).tolist() == list(range(60))


@on_linux
def test_a_worker_that_dies_before_it_connects_is_noticed(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: os._exit(5))
    with pytest.raises(RuntimeError, match="exit code 5"):
        list(DataLoader(range(4), num_workers=1))


def test_a_timeout_names_the_worker_and_its_indices(tmp_path):
    gate = Gate(tmp_path, 2)
    batches = iter(DataLoader(Made(6, gate), 2, num_workers=2))
    assert next(batches).tolist() == [0, 1]
    # Set late, so that a slow start cannot run into it.
    batches._timeout = 0.2
    message = r"timed out after 0.2 seconds.*worker 1 \(pid \d+\).*indices \[2, 3\]"
    with pytest.raises(RuntimeError, match=message):
        next(batches)
    batches._timeout = 0
    gate.open()
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]


@on_linux
def test_a_worker_stuck_on_a_lock_that_it_inherited_is_named_and_ended():
    lock = threading.Lock()
    with lock:
        batches = iter(DataLoader(Made(2, lambda it: lock.acquire()), num_workers=1, timeout=0.3))
    with pytest.raises(RuntimeError, match=r"timed out.*worker 0"):
        next(batches)


@on_linux
def test_ctrl_c_interrupts_next_and_spares_the_workers(tmp_path):
    gate = Gate(tmp_path, 0)
    batches = iter(DataLoader(Made(3, gate), None, num_workers=1))
    eventually(gate.reached.exists)
    os.kill(batches._workers[0].pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        next(batches)
    gate.open()
    assert list(batches) == [0, 1, 2]


def announce_and_sleep(index):
    print(os.getpid(), flush=True)
    time.sleep(600)


def wait_for_sleepers(method):
    list(DataLoader(Made(2, announce_and_sleep), num_workers=1, multiprocessing_context=method))


@on_linux
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_end_with_a_killed_consumer_even_inside_user_code(method):
    with subprocess.Popen(
        command_for(wait_for_sleepers, method), stdout=subprocess.PIPE
    ) as consumer:
        worker = int(consumer.stdout.readline())
        consumer.kill()
    eventually(lambda: not is_running(worker), seconds=20)


def exit_in_mid_epoch():
    global batches
    loader = DataLoader(Made(99, filled), num_workers=2, persistent_workers=True)
    next(iter(loader))
    batches = iter(loader), iter(DataLoader(Made(99, filled), num_workers=1))
    next(batches[0])


def test_exiting_in_mid_epoch_is_silent():
    in_new_process(exit_in_mid_epoch)


MEET_WHILE_IMPORTING = """
import multiprocessing, os, pathlib, time

here = pathlib.Path(__file__).parent
if __name__ != "__main__":
    (here / f"{os.getpid()}.worker").touch()
    while len(list(here.glob("*.worker"))) < 2:
        time.sleep(0.01)


class Large:
    def __init__(self, shared):
        self.shared, self.ballast = shared, bytes(1 << 20)

    def __getitem__(self, index):
        return index + self.shared.value


if __name__ == "__main__":
    from pinlane.torch import DataLoader

    context = multiprocessing.get_context("spawn")
    options = {"sampler": [0, 1], "num_workers": 2, "multiprocessing_context": context}
    assert list(DataLoader(Large(context.Value("i", 5)), None, **options)) == [5, 6]
"""


def test_spawned_workers_import_side_by_side_however_large_the_dataset(tmp_path):
    (tmp_path / "main.py").write_text(MEET_WHILE_IMPORTING)
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True)


def respawning(dataset, **options):
    options = {"num_workers": 2, "on_worker_death": "respawn", **options}
    return DataLoader(dataset, 3, generator=torch.Generator().manual_seed(1), **options)


@on_linux
@pytest.mark.parametrize("in_order", [True, False])
def test_a_respawn_completes_the_epoch(in_order, tmp_path):
    loader = respawning(Made(60, Killer(tmp_path, 0, 20, 21, 59)), in_order=in_order)
    seen = torch.cat(list(loader)).tolist()
    assert (seen if in_order else sorted(seen)) == list(range(60))
    assert loader.stats()["respawns"] == 4


@on_linux
def test_a_replacement_does_not_replay_old_draws(tmp_path):
    batches = list(respawning(Made(30, Killer(tmp_path, 15, make=augmented)), num_workers=1))
    for library in range(3):
        assert torch.cat([draws[library] for _, draws in batches]).unique().numel() == 30


@on_linux
def test_seeding_by_batch_depends_on_neither_workers_nor_deaths(tmp_path):
    def epochs(make, workers):
        loader = respawning(Made(30, make), num_workers=workers, seeding="batch", shuffle=True)
        return [list(loader), list(loader)]

    state = torch.get_rng_state()
    want = epochs(augmented, 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(epochs(augmented, 3), want)
    assert_same(epochs(Killer(tmp_path, 4, 17, make=augmented), 2), want)
    every_draw = torch.cat([it for epoch in want for _, draws in epoch for it in draws])
    assert every_draw.unique().numel() == 180


@on_linux
def test_a_batch_that_keeps_killing_raises_and_names_its_indices(tmp_path):
    loader = respawning(Made(30, Killer(tmp_path, 7, always=True)))
    with pytest.raises(RuntimeError, match=r"indices \[6, 7, 8\].*3 tries"):
        list(loader)
    assert loader.stats()["respawns"] == 2


@on_linux
def test_a_stream_with_state_survives_deaths_in_any_epoch(tmp_path):
    killer = Killer(tmp_path, 0, 13, 14)
    loader = respawning(Counter(25, killer), persistent_workers=True)
    steady = respawning(Counter(25, unchanged), persistent_workers=True)
    for _ in range(2):
        assert_same(list(loader), list(steady))
        for mark in tmp_path.iterdir():
            mark.unlink()
    assert loader.stats()["respawns"] == 6


@on_linux
def test_a_stream_without_state_is_not_replayed():
    batches = iter(respawning(Shards(99, 99)))
    next(batches)
    batches._workers[0].kill()
    with pytest.raises(RuntimeError, match=r"cannot be replayed.*state_dict"):
        list(batches)
