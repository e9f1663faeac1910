"""How much shared memory loaders take: under a limit, and when they are idle."""

import time

import pytest
import torch
from support import eventually, in_fork, on_linux

from pinlane.torch import DataLoader

KIB = 1 << 10


class Varied(torch.utils.data.Dataset):
    """Two tensors and a label. The last sample is the largest, at 1 MiB."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        size = 8 if index == 59 else 1 + index * 7 % 6
        image, mask = (
            torch.full((size * kib * KIB,), index, dtype=torch.uint8) for kib in (96, 32)
        )
        return mask, image, index


@on_linux
@pytest.mark.parametrize("in_order", [True, False])
def test_a_limit_with_room_for_three_batches_holds(in_order):
    limit = 3 * 1028 * KIB
    loader = DataLoader(Varied(), num_workers=4, memory_limit=limit, in_order=in_order)
    for _ in range(2):
        assert sorted(int(image[0, -1]) for _, image, _ in loader) == list(range(60))
    assert loader.stats()["peak_arena_bytes"] <= limit


class SlowAtFirst(torch.utils.data.Dataset):
    """The fourth worker is ready before the others."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.2 if index < 3 else 0)
        return torch.ones(1024 * KIB, dtype=torch.uint8)


@on_linux
def test_the_limit_holds_although_forked_workers_keep_the_last_epochs_batch():
    limit = 3 * 1028 * KIB
    options = {"num_workers": 4, "multiprocessing_context": "fork", "memory_limit": limit}
    loader = DataLoader(SlowAtFirst(), **options)
    for _ in range(3):
        for batch in loader:
            assert batch[0, -1] == 1
    assert loader.stats()["peak_arena_bytes"] <= limit


@on_linux
@pytest.mark.parametrize("persistent", [False, True])
def test_idle_loaders_keep_one_pool_between_them(persistent):
    def run():
        options = {"num_workers": 1, "persistent_workers": persistent}
        loaders = [DataLoader(Varied(), **options) for _ in range(3)]
        for _ in range(2):
            for loader in loaders:
                assert sum(1 for _ in loader) == 60
            eventually(
                lambda: sum(it.stats()["arena_bytes"] > 0 for it in loaders) == 1, seconds=30
            )
        return True

    assert in_fork(run)
