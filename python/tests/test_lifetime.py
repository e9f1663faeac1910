"""What the consumer holds is its own, and the pool neither leaks nor starts afresh."""

import copy
import functools
import gc
import io
import os
import pickle

import pytest
import torch
from sources import Gate, Made, filled
from support import (
    assert_same,
    eventually,
    in_arena,
    in_fork,
    in_new_process,
    is_running,
    on_linux,
    with_small_shm,
)
from torch.utils.data import default_collate

from pinlane.torch import DataLoader

MIB = 1 << 20


def blocks(count, size):
    return Made(count, functools.partial(filled, size=size // 4))


def shared_under_a_view(batch):
    view = batch.numpy()
    batch.share_memory_()
    return view


KEEPING = {
    "slice": (lambda batch: batch[:, 5:9], torch.as_tensor),
    "NumPy view": (lambda batch: batch.numpy(), torch.as_tensor),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": (torch.Tensor.untyped_storage, torch.IntTensor().set_),
    "view of a moved storage": (shared_under_a_view, torch.as_tensor),
}


@pytest.mark.parametrize("collate_fn", [None, torch.stack])
@pytest.mark.parametrize("how", KEEPING)
def test_any_view_keeps_its_values_after_the_loader_is_gone(how, collate_fn):
    keep, read = KEEPING[how]
    loader = DataLoader(
        blocks(40, 1 << 17), num_workers=2, prefetch_factor=1, collate_fn=collate_fn
    )
    kept = [keep(batch) for batch in loader]
    del loader
    assert [read(view).unique().tolist() for view in kept] == [[it] for it in range(40)]


@pytest.mark.parametrize("collate_fn", [None, lambda it: [row.numpy() for row in it] + it])
def test_a_dropped_batch_is_released_without_the_collector(collate_fn):
    loader = DataLoader(blocks(6, MIB), 2, num_workers=1, collate_fn=collate_fn)
    gc.disable()
    try:
        batches = list(loader)
        assert loader.stats()["held_bytes"] >= 6 * MIB
        del batches
        assert loader.stats()["held_bytes"] == 0
    finally:
        gc.enable()


def test_keeping_labels_does_not_keep_images():
    loader = DataLoader(Made(64, lambda it: (filled(it, MIB // 4), it)), 2, num_workers=2)
    labels = [label for _, label in loader]
    assert loader.stats()["held_bytes"] < len(labels) * 65536
    assert loader.stats()["peak_arena_bytes"] < 48 * MIB


def test_tensors_of_one_batch_are_independent():
    ((first, second),) = DataLoader([(torch.ones(2), torch.ones(2))], num_workers=1)
    weight = torch.ones(2, requires_grad=True)
    loss = (first * weight).sum()
    second.add_(1)
    loss.backward()
    file = io.BytesIO()
    torch.save(first, file)
    assert file.tell() < 4096
    for twin in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert_same(twin, torch.ones(1, 2))


def test_a_batch_can_be_the_dataset_of_another_loader():
    batches = list(DataLoader(blocks(6, 4096), 2, num_workers=1))
    for cls in (DataLoader, torch.utils.data.DataLoader):
        assert_same(list(cls(batches, None, num_workers=1)), batches)


@on_linux
def test_arenas_stay_warm_when_workers_do_not_persist():
    def arenas():
        with open("/proc/self/maps") as maps:
            return {line.split()[4] for line in maps if " rw-s " in line}

    loader = DataLoader(blocks(16, MIB), 2, num_workers=2)
    kept = list(loader)
    assert all(map(in_arena, kept))
    del kept
    warm, size = arenas(), loader.stats()["arena_bytes"]
    for _ in range(3):
        assert sum(int(batch[0, 0]) for batch in loader) == 56
    assert arenas() <= warm
    assert 16 * MIB <= loader.stats()["arena_bytes"] <= size


@on_linux
@pytest.mark.parametrize(("descriptors", "batches", "fields"), [(256, 100_000, 1), (128, 40, 500)])
def test_keeping_every_batch_needs_few_descriptors(descriptors, batches, fields):
    def keep_all():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
        dataset = Made(batches, lambda it: dict.fromkeys(map(str, range(fields)), it))
        kept = list(DataLoader(dataset, num_workers=4, prefetch_factor=8))
        return [batch[str(fields - 1)].item() for batch in kept] == list(range(batches))

    assert in_fork(keep_all)


def load_more_than_shm_holds():
    for collate_fn in (None, torch.stack, lambda samples: default_collate(samples)):
        loader = DataLoader(blocks(12, 16 * MIB), 2, num_workers=2, collate_fn=collate_fn)
        assert [int(batch[1, -1]) for batch in loader] == list(range(1, 12, 2))
    with pytest.raises(MemoryError, match="bytes"):
        list(DataLoader(blocks(1, 80 * MIB), num_workers=1, backing="shm"))
    assert os.listdir("/dev/shm") == []


@on_linux
def test_it_runs_with_the_shm_of_a_default_container():
    in_new_process(load_more_than_shm_holds, wrapper=with_small_shm(64))


def test_a_batch_beyond_the_memory_limit_raises_and_the_next_arrives():
    dataset = Made(2, lambda it: filled(it, MIB if it else 4 * MIB))
    batches = iter(DataLoader(dataset, num_workers=1, memory_limit=8 * MIB))
    with pytest.raises(MemoryError, match=str(8 * MIB)):
        next(batches)
    assert next(batches).shape == (1, MIB)


@pytest.mark.parametrize("in_order", [True, False])
def test_later_batches_do_not_starve_a_slow_one_of_memory(in_order, tmp_path):
    gate = Gate(tmp_path, 0, functools.partial(filled, size=MIB // 4))
    loader = DataLoader(Made(12, gate), num_workers=3, memory_limit=3 * MIB, in_order=in_order)
    batches = iter(loader)
    seen = [] if in_order else [int(next(batches)[0, 0]) for _ in range(4)]
    eventually(lambda: loader.stats()["arena_bytes"] > 0)
    gate.open()
    seen += [int(batch[0, 0]) for batch in batches]
    assert (seen if in_order else sorted(seen)) == list(range(12))
    assert (seen[0] == 0) == in_order


@on_linux
@pytest.mark.parametrize("persistent", [False, True])
def test_letting_go_stops_the_workers_and_closes_every_descriptor(persistent):
    # While a batch is held, the process watches each child that it forks.
    _held = next(iter(DataLoader(blocks(99, 4096), num_workers=1)))
    gc.collect()
    before = os.listdir("/proc/self/fd")
    loader = DataLoader(blocks(99, 4096), num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    pids = [worker.pid for worker in batches._workers]
    del batches
    assert [is_running(pid) for pid in pids] == [persistent] * 2
    del loader
    assert not any(map(is_running, pids))
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@on_linux
def test_a_forked_child_uses_the_loader_without_disturbing_its_parent():
    loader = DataLoader(range(8), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    assert next(batches) == 0
    assert in_fork(lambda: list(loader)) == list(range(8))
    assert list(batches) == list(range(1, 8))
