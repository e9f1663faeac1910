"""`SharedList`: one copy of a list, for every process."""

import multiprocessing
import pickle
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import PATIENCE, START_METHODS, assert_same, on_linux

from pinlane import SharedList
from pinlane.torch import DataLoader


def never():
    raise AssertionError("the list is built twice")
    yield


def test_it_is_a_sequence_of_fresh_copies():
    items = [{"boxes": [1]}, None, "text", np.arange(3), torch.ones(2), b"x" * 300_000, 2**80]
    shared = SharedList(iter(items))
    shared[0]["boxes"].clear()
    assert isinstance(shared, Sequence) and shared.nbytes > 300_000
    assert_same(list(shared), items)
    for index in (-1, np.int64(2), slice(None, None, -2), slice(5, 99), slice(3, 1)):
        assert_same(shared[index], items[index])
    for index in (7, -8):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = 1
    assert list(SharedList([])) == [] and SharedList(["a", "b", "c"]).index("c") == 2


def test_a_row_does_not_bring_its_table_along():
    table = torch.arange(100_000.0).reshape(100, 1000)
    shared = SharedList((row, row[::500]) for row in table)
    assert shared.nbytes < 1.5 * table.nbytes
    assert_same(shared[7], (table[7], table[7, ::500]))


class Item:
    pass


def test_a_generators_items_are_not_held():
    alive = weakref.WeakSet()

    def items():
        for _ in range(100):
            alive.add(item := Item())
            assert len(alive) <= 2
            yield item

    assert len(SharedList(items())) == 100


def test_it_pickles_as_a_handle_that_workers_open():
    shared = SharedList({"number": number} for number in range(5000))
    handle = pickle.dumps(shared)
    assert len(handle) < 300
    loader = DataLoader(shared, 1000, num_workers=1, multiprocessing_context=START_METHODS[-1])
    assert torch.cat([batch["number"] for batch in loader]).tolist() == list(range(5000))
    with pytest.raises(FileNotFoundError, match=r"pickle list\(shared\)"):
        pickle.loads(pickle.dumps(SharedList([1])))


def test_a_name_is_built_once_and_refused_to_other_items(name):
    def slowly():
        starts.append(1)
        time.sleep(0.1)
        yield from range(100)

    starts = []
    with ThreadPoolExecutor() as pool:
        lists = list(pool.map(lambda _: SharedList(slowly(), name=name), range(4)))
    lists += [SharedList(never(), name=name), SharedList(range(100), name=name)]
    assert starts == [1] and all(list(it) == list(range(100)) for it in lists)
    lists.append(SharedList(list(range(100)), name=name))
    for other in (range(99), range(1, 101), [*range(7), -7, *range(8, 100)]):
        with pytest.raises(FileExistsError, match="100 other items"):
            SharedList(other, name=name)


def test_a_builder_that_fails_leaves_the_name_to_the_next(name):
    with pytest.raises(ZeroDivisionError) as kept:
        SharedList((1 // number for number in (1, 0)), name=name)
    assert list(SharedList(["a", "b"], name=name)) == ["a", "b"] and kept.traceback


@on_linux
def test_a_waiter_takes_over_from_a_builder_that_is_killed(name):
    context = multiprocessing.get_context("fork")
    halfway = context.Event()

    def stalling():
        yield from "wrong"
        halfway.set()
        time.sleep(PATIENCE)

    builder = context.Process(target=lambda: SharedList(stalling(), name=name))
    builder.start()
    assert halfway.wait(PATIENCE)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(SharedList, iter("ok"), name=name)
        time.sleep(0.1)
        was_waiting = not waiter.done()
        builder.kill()
        assert was_waiting and list(waiter.result(PATIENCE)) == ["o", "k"]
    builder.join()


@pytest.mark.parametrize(
    ("items", "cure"), [({"a": 1}, r"\.items\(\)"), ("ab", r"\[text\]"), (b"ab", r"\[text\]")]
)
def test_what_would_lose_its_meaning_as_a_list_is_refused(items, cure):
    with pytest.raises(TypeError, match=cure):
        SharedList(items)
