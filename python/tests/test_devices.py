"""Pinning and devices, on the simulated driver. torch's own CUDA cannot run on it."""

import collections
import threading

import device_scenarios as scenarios
import pytest
import torch
from simulated import counters, simulate
from sources import Made
from support import assert_same

from pinlane.torch import DataLoader


def test_import_and_probe_create_no_context(tmp_path):
    simulate(scenarios.probe_without_a_context, reports=tmp_path, profile="two-gpus")


@pytest.mark.parametrize(
    ("faults", "route"), [(None, "pinned"), ("cuMemHostRegister=801", "staged")]
)
def test_dlpack_makes_the_consumers_stream_wait_for_the_upload(faults, route, tmp_path):
    simulate(scenarios.upload_for_a_consumers_stream, route, reports=tmp_path, faults=faults)


@pytest.mark.parametrize(
    ("profile", "route"), [("discrete", "ipc"), ("orin", "pinned"), ("windows", "pinned")]
)
def test_device_made_batches_arrive_on_every_route(profile, route, tmp_path):
    simulate(scenarios.receive_device_made_batches, route, reports=tmp_path, profile=profile)


def test_the_arrays_of_a_pickled_object_stay_on_the_host(tmp_path):
    simulate(scenarios.unpickle_where_every_leaf_is_uploaded, reports=tmp_path)


def test_a_batch_beyond_the_device_memory_limit_raises(tmp_path):
    simulate(scenarios.exceed_the_device_memory_limit, reports=tmp_path)


def test_a_pinned_tensor_may_be_dropped_while_it_is_copied(tmp_path):
    simulate(scenarios.drop_pinned_tensors_early, reports=tmp_path)


def block(index):
    return torch.full((scenarios.SIZE,), index, dtype=torch.uint8)


class PinsItself:
    pinned = False

    def pin_memory(self):
        self.pinned = True
        return self


class Fields(dict):
    pass


Pair = collections.namedtuple("Pair", "left right")


def mixed(samples):
    fields = Fields(pair=Pair(torch.stack(samples), (1, "a")), own=[PinsItself()])
    fields.note = "kept"
    return fields


def check_mixed(workers):
    (batch,) = DataLoader(Made(2, block), 2, num_workers=workers, collate_fn=mixed, pin_memory=True)
    assert batch.pop("own")[0].pinned
    want = mixed([block(0), block(1)])
    del want["own"]
    assert_same(batch, want)


def load_pinned():
    list(DataLoader(Made(2, block), num_workers=1))
    assert counters() == {}
    for workers, collate_fn in [(2, None), (2, torch.stack), (0, None), (0, torch.stack)]:
        options = {"num_workers": workers, "collate_fn": collate_fn, "pin_memory_device": "cuda:1"}
        loader = DataLoader(Made(24, block), pin_memory=True, **options)
        threads = threading.active_count()
        for _ in range(2):
            batches = iter(loader)
            pids = [it.pid for it in getattr(batches, "_workers", [])]
            assert threading.active_count() == threads
            uploaded = scenarios.upload_and_drop(batches, torch.Tensor.data_ptr, device=1)
            assert uploaded == [[it] for it in range(24)]
            assert [counters(pid) for pid in pids] == [{}] * workers
        stats = loader.stats()
        assert (stats["routes"], stats["batches"]) == ({"pinned": 48}, 48)
        assert stats["pinned_bytes"] > 0
    assert counters()["contexts.0"] == 0
    check_mixed(0), check_mixed(1)
    global left_in_mid_epoch
    left_in_mid_epoch = DataLoader(
        Made(9, block), num_workers=1, pin_memory=True, persistent_workers=True
    )
    next(iter(left_in_mid_epoch)), next(iter(left_in_mid_epoch))


def test_the_loader_pins_its_arenas_for_the_chosen_device_alone(tmp_path):
    simulate(load_pinned, reports=tmp_path, profile="two-gpus")


def load_pinned_at_a_limit():
    limit = 3 * scenarios.SIZE // 2
    loader = DataLoader(Made(12, block), pin_memory=True, memory_limit=limit)
    uploaded = scenarios.upload_and_drop(loader, torch.Tensor.data_ptr)
    assert uploaded == [[it] for it in range(12)]
    assert loader.stats()["peak_arena_bytes"] <= limit
    with pytest.raises(MemoryError, match="memory_limit"):
        list(loader)


def test_a_loader_without_workers_does_not_wait_for_itself_at_a_limit(tmp_path):
    simulate(load_pinned_at_a_limit, reports=tmp_path)


def load_where_registration_is_refused():
    for workers in (0, 1):
        loader = DataLoader(Made(3, block), num_workers=workers, pin_memory=True)
        assert_same(list(loader), [block(it)[None] for it in range(3)])
        assert loader.stats()["routes"] == {"shared": 3}
        assert "regist" in loader.stats()["route_reason"], loader.stats()
        check_mixed(workers)


def test_refused_registration_is_reported_and_the_values_are_right(tmp_path):
    simulate(load_where_registration_is_refused, reports=tmp_path, profile="nano")
