"""`pinlane.Queue`, in the place of `multiprocessing`'s and torch's."""

import dataclasses
import gc
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support import (
    HERE,
    PATIENCE,
    Children,
    assert_same,
    eventually,
    generated,
    in_arena,
    in_fork,
    on_linux,
    stop,
    succeed,
)

import pinlane

pytestmark = on_linux


@dataclasses.dataclass
class Step:
    observation: torch.Tensor
    reward: np.float32


def drain(items):
    got = []
    while not items.empty():
        got.append(items.get(timeout=PATIENCE))
    return got


def test_it_has_the_methods_and_exceptions_of_multiprocessing():
    items = pinlane.Queue(2)
    public = {it for it in vars(type(multiprocessing.Queue())) if it[0] != "_"}
    assert public <= set(dir(items)) and pinlane.Queue[int]
    for get in (items.get_nowait, lambda: items.get(timeout=0.01), lambda: items.get(True, -1)):
        with pytest.raises(queue.Empty):
            get()
    assert (items.qsize(), items.empty(), items.full()) == (0, True, False)
    items.put_nowait("a"), items.put("b", timeout=PATIENCE)
    assert (items.qsize(), items.empty(), items.full()) == (2, False, True)
    for put in (items.put_nowait, lambda it: items.put(it, timeout=0.01)):
        with pytest.raises(queue.Full):
            put("c")
    assert items.get_nowait() == "a"
    items.put_nowait("d")
    assert [items.get(), items.get()] == ["b", "d"]
    with pytest.raises(TypeError, match="pickle"):
        items.put(threading.Lock())
    items.close(), items.join_thread(), items.cancel_join_thread()
    for call in (items.get, lambda: items.put(1)):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_any_item_arrives_as_a_snapshot_of_itself():
    items, tensor = pinlane.Queue(), torch.arange(50_000.0)
    sent = [
        None,
        (1, 2.5, "three", 1 << 70),
        {"x": tensor, 4: np.eye(3).T},
        Step(tensor[::3], np.float32(0.5)),
        list(range(100_000)),
        os.urandom(3 << 20),
        pinlane.Tagged("pickle", {1, 2}),
        torch.nn.Linear(2, 2).state_dict(),
        torch.eye(2).to_sparse(),
    ]
    want = pickle.loads(pickle.dumps(sent[:-1])) + sent[-1:]
    for item in sent:
        items.put(item)
    items.put([sent[2], sent[2]])
    tensor.zero_()
    *got, twice = drain(items)
    assert got.pop(6).value == want.pop(6).value
    assert_same(got, want)
    assert twice[0] is twice[1]
    assert in_arena(got[2]["x"].add_(1))


def test_nothing_waits_for_a_getter():
    items = pinlane.Queue()
    for number in range(2000):
        items.put_nowait((number, np.full(8, number)))
    assert items.qsize() == 2000
    assert [(a, b[-1]) for a, b in drain(items)] == [(it, it) for it in range(2000)]


def echo(requests, answers):
    while (request := requests.get()) is not None:
        answers.put(request * 2)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_passes_to_a_child_and_outlives_the_makers_own_object(method):
    requests, answers = pinlane.Queue(), pinlane.Queue(1)
    requests.put(np.arange(3)), requests.put(None)
    with Children(method) as children:
        child = children.start(echo, requests, answers)
        del requests
        gc.collect()
        succeed(child)
    assert_same(answers.get_nowait(), np.arange(3) * 2)


def test_a_queue_that_no_other_process_knows_is_freed():
    def count_descriptors():
        counts = []
        for _ in range(20):
            items = pinlane.Queue()
            items.put(np.ones(9)), items.get()
            del items
            counts.append(psutil.Process().num_fds())
        return counts

    counts = in_fork(count_descriptors)
    assert counts[-1] < counts[0] + 10


def test_many_putters_and_getters_move_each_item_once_and_in_order():
    items, results = pinlane.Queue(8), pinlane.Queue()

    def put(putter):
        for number in range(200):
            items.put((putter, number))

    def get():
        results.put(list(iter(items.get, None)))

    with Children() as children:
        getters = [children.start(get) for _ in range(2)]
        putters = [children.start(put, putter) for putter in range(2)]
        threads = [threading.Thread(target=get), threading.Thread(target=put, args=(2,))]
        for thread in threads:
            thread.daemon = True
            thread.start()
        succeed(*putters), threads[1].join()
        for _ in range(3):
            items.put(None)
        succeed(*getters), threads[0].join()
    shares = drain(results)
    assert sorted(itertools.chain(*shares)) == list(itertools.product(range(3), range(200)))
    for share, putter in itertools.product(shares, range(3)):
        numbers = [number for who, number in share if who == putter]
        assert numbers == sorted(numbers)


def test_a_thread_that_waits_for_room_does_not_share_its_putter():
    """Sharing it made `qsize` and `put_nowait` wait for that thread."""
    items, putters = pinlane.Queue(1), []

    def put():
        putters.append(items._open_putter())
        items.put("second")

    items.put("first")
    thread = threading.Thread(target=put, daemon=True)
    thread.start()
    eventually(lambda: putters)
    assert putters[0] is not items._open_putter() and items.full()
    with pytest.raises(queue.Full):
        items.put_nowait("refused")
    assert [items.get(timeout=PATIENCE) for _ in range(2)] == ["first", "second"]
    thread.join()


@pytest.mark.parametrize("maxsize", [0, 50])
def test_puts_that_follow_each_other_keep_their_order_across_threads(maxsize):
    items = pinlane.Queue(maxsize)
    with ThreadPoolExecutor(1) as other:
        for number in range(0, 40, 2):
            items.put(number)
            other.submit(items.put, number + 1).result()
    assert drain(items) == list(range(40))


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_shared_tensor_stays_shared(strategy):
    def run():
        torch.multiprocessing.set_sharing_strategy(strategy)
        items, shared = pinlane.Queue(1), torch.zeros(4).share_memory_()
        with Children() as children:
            child = children.start(lambda: items.get()["view"].add_(1))
            items.put({"view": shared[2:]})
            succeed(child)
        return shared.tolist()

    assert in_fork(run) == [0, 0, 1, 1]


def test_a_shared_tensor_outlives_its_putter_and_a_refused_one_is_let_go():
    items = pinlane.Queue(2)

    def put_twice():
        shared = torch.arange(4).share_memory_()
        items.put(shared), items.put(shared)
        for _ in range(50):
            with pytest.raises(queue.Full):
                items.put_nowait(shared)

    before = psutil.Process().num_fds()
    with Children() as children:
        succeed(children.start(put_twice))
    first, second = items.get(), items.get()
    first += 1
    assert second.tolist() == [1, 2, 3, 4]
    eventually(lambda: psutil.Process().num_fds() < before + 40)


def test_a_getter_that_is_out_of_descriptors_loses_no_item_and_recovers():
    resource = pytest.importorskip("resource")
    items = pinlane.Queue()

    def get():
        with pytest.raises(queue.Empty):
            items.get_nowait()
        items.put(np.arange(100_000))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises((OSError, pinlane.Error), match="descriptors"):
            items.get(timeout=PATIENCE)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return items.get(timeout=PATIENCE).sum()

    assert in_fork(get) == np.arange(100_000).sum()


def payload(number):
    return np.full(1 + number * 7919 % 30_000, number)


@generated(3)
def test_killed_putters_and_getters_block_nobody_and_spoil_nothing(rng):
    items, progress = pinlane.Queue(4), multiprocessing.RawArray("q", 2)

    def put():
        for number in itertools.count():
            items.put((number, payload(number)))
            progress[0] = number + 1

    def get():
        while True:
            number, array = items.get()
            assert number == progress[1]
            assert_same(array, payload(number))
            progress[1] = number + 1

    with Children() as children:
        victims = [children.start(put), children.start(get)]
        eventually(lambda: progress[1] > 20)
        rng.shuffle(victims)
        for victim in victims:
            time.sleep(rng.random() / 100)
            victim.kill(), victim.join()
        assert [victim.exitcode for victim in victims] == [-signal.SIGKILL] * 2
    left = drain(items)
    for number, array in left:
        assert_same(array, payload(number))
    # Each may have died between its call and its count.
    first, end = (left[0][0], left[-1][0] + 1) if left else (progress[0], progress[0])
    assert [number for number, _ in left] == list(range(first, end))
    assert first - progress[1] <= 1 and end - progress[0] in (0, 1)
    for number in range(4):
        items.put(number, timeout=PATIENCE)
    assert drain(items) == [0, 1, 2, 3]


def test_a_stopped_putter_blocks_nobody():
    items = pinlane.Queue()

    def put():
        for number in itertools.count():
            items.put(number)
            time.sleep(0.001)

    with Children() as children:
        child = children.start(put)
        assert items.get(timeout=PATIENCE) == 0
        stop(child)
        items.put("last")
        eventually(lambda: items.get(timeout=PATIENCE) == "last")


def test_the_makers_death_ends_a_wait():
    meeting = pinlane.Queue()

    def make():
        items = pinlane.Queue()
        meeting.put(items)
        items.put("first")
        signal.pause()

    with Children() as children:
        maker = children.start(make)
        items = meeting.get(timeout=PATIENCE)
        assert items.get(timeout=PATIENCE) == "first"
        threading.Timer(0.05, maker.kill).start()
        ended = (pinlane.PeerDiedError, pinlane.ClosedError)
        for call in (items.get, lambda: items.put(1), items.qsize, items.get):
            with pytest.raises(ended, match="the process that made this queue has ended"):
                call()
            maker.join()


def test_a_program_exits_while_a_thread_waits_and_ctrl_c_ends_a_wait():
    program = """
import os, signal, threading, pinlane
signal.signal(signal.SIGINT, signal.default_int_handler)
empty, full = pinlane.Queue(), pinlane.Queue(1)
full.put(0)
threading.Thread(target=empty.get, daemon=True).start()
for wait in (empty.get, lambda: full.put(1)):
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait()
    except KeyboardInterrupt:
        print(empty.qsize(), full.qsize())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 1\n0 1\n", "")


def test_the_example_learns():
    example = HERE.parent / "examples" / "learner_and_actors.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reward, exits = (line.rpartition(": ")[2] for line in result.stdout.splitlines())
    assert float(reward) > 0.7 and exits == "[0, 0]"
