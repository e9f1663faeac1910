"""Pinning and devices, on the simulated driver. torch's own CUDA cannot run on it."""

import collections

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


def test_a_receiver_fences_the_stream_that_it_is_given(tmp_path):
    simulate(scenarios.fence_a_named_stream, reports=tmp_path)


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


def check_mixed():
    (batch,) = DataLoader(Made(2, block), 2, num_workers=1, collate_fn=mixed, pin_memory=True)
    assert batch.pop("own")[0].pinned
    want = mixed([block(0), block(1)])
    del want["own"]
    assert_same(batch, want)


def load_pinned():
    list(DataLoader(Made(2, block), num_workers=1))
    assert counters() == {}
    for collate_fn in (None, torch.stack):
        options = {"num_workers": 2, "collate_fn": collate_fn, "pin_memory_device": "cuda:1"}
        loader = DataLoader(Made(6, block), pin_memory=True, **options)
        for _ in range(2):
            batches = iter(loader)
            pids = [it.pid for it in batches._workers]
            uploaded = scenarios.upload_and_drop(batches, torch.Tensor.data_ptr, device=1)
            assert uploaded == [[it] for it in range(6)]
            assert [counters(pid) for pid in pids] == [{}, {}]
        stats = loader.stats()
        assert (stats["routes"], stats["batches"], stats["copied"]) == ({"pinned": 12}, 12, 0)
        assert stats["pinned_bytes"] > 0
    assert counters()["contexts.0"] == 0
    check_mixed()
    global left_in_mid_epoch
    left_in_mid_epoch = DataLoader(
        Made(9, block), num_workers=1, pin_memory=True, persistent_workers=True
    )
    next(iter(left_in_mid_epoch)), next(iter(left_in_mid_epoch))


def test_the_loader_pins_its_arenas_for_the_chosen_device_alone(tmp_path):
    simulate(load_pinned, reports=tmp_path, profile="two-gpus")


def load_where_registration_is_refused():
    loader = DataLoader(Made(3, block), num_workers=1, pin_memory=True)
    assert_same(list(loader), [block(it)[None] for it in range(3)])
    assert loader.stats()["routes"] == {"shared": 3}
    assert "regist" in loader.stats()["route_reason"], loader.stats()
    check_mixed()


def test_refused_registration_is_reported_and_the_values_are_right(tmp_path):
    simulate(load_where_registration_is_refused, reports=tmp_path, faults="cuMemHostRegister=801")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fence_stream": "side"}, TypeError, "fence_stream must be a CUDA stream"),
        ({"route": "pinned"}, ValueError, "route must be 'mapped'"),
        ({"route": "mapped"}, ValueError, "needs a CUDA device"),
    ],
)
def test_a_bad_placement_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        DataLoader(range(3), **options)
