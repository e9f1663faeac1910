"""The loader's own options and counters."""

import copy
import pickle
import time

import pytest
import torch
from sources import Gate, Made, filled
from support import assert_same, eventually, mapping_of, on_linux

from pinlane.torch import DataLoader


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("device", "meta", ValueError),
        ("memory_limit", 0, ValueError),
        ("memory_limit", "1G", TypeError),
        ("backing", "disk", ValueError),
        ("on_worker_death", "ignore", ValueError),
        ("seeding", "sample", ValueError),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value, error):
    with pytest.raises(error, match=f"{option}.*{value}"):
        DataLoader(range(3), **{option: value})


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_device_that_is_not_there_raises_from_iter(workers):
    with pytest.raises(RuntimeError, match="CUDA"):
        iter(DataLoader(range(3), num_workers=workers, device="cuda"))


def test_a_subclass_may_use_the_names_of_the_options():
    class Own(DataLoader):
        memory_limit = 1
        stateful = property(lambda self: True)

        def __init__(self):
            self.device = "cuda"
            super().__init__(Made(2, filled), num_workers=1)
            self.backing = "mine"

    loader = Own()
    assert [batch.device.type for batch in loader] == ["cpu", "cpu"]
    assert (loader.device, loader.memory_limit, loader.backing) == ("cuda", 1, "mine")
    assert not hasattr(loader, "state_dict")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_has_the_options_but_not_the_pool(clone):
    options = {"num_workers": 1, "persistent_workers": True, "seeding": "batch", "stateful": True}
    loader = DataLoader(range(6), 2, **options)
    batches = iter(loader)
    first = next(batches)
    twin = clone(loader)
    assert {name: getattr(twin, name) for name in options} == options
    assert twin.stats()["arena_bytes"] == 0 and twin.state_dict()["progress"] is None
    assert_same(list(twin), [first, *batches])


@on_linux
@pytest.mark.parametrize(("backing", "name"), [("shm", "/dev/shm/"), ("memfd", "memfd:")])
def test_the_backing_can_be_chosen(backing, name):
    (batch,) = DataLoader(Made(1, filled), num_workers=1, backing=backing)
    assert name in mapping_of(batch.data_ptr())


def test_stats_count_only_what_was_delivered():
    loader = DataLoader(Made(20, filled), 2, num_workers=2, persistent_workers=True)
    assert loader.stats()["batches"] == 0
    next(iter(loader))
    list(loader)
    stats = loader.stats()
    assert (stats["batches"], stats["bytes"], stats["routes"]) == (11, 22 * 4096, {"shared": 11})
    assert stats["arena_bytes"] > 0 == stats["pinned_bytes"]
    assert stats["wait_seconds"] > 0


@pytest.mark.parametrize("slow", ["workers", "consumer"])
def test_stats_name_the_bottleneck(slow, tmp_path):
    def pause(side):
        time.sleep(0.1 if side == slow else 0)
        return 0

    gate = Gate(tmp_path, 1, lambda index: pause("workers"))
    gate.open()
    loader = DataLoader(Made(12, gate), num_workers=1)
    batches = iter(loader)
    # The worker's start would count as waiting.
    eventually(gate.reached.exists)
    for _ in batches:
        pause("consumer")
    assert loader.stats()["bottleneck"] == slow
