"""`pinlane.torch.install()`: torch's own DataLoader on pinlane."""

import functools
import gc
import multiprocessing
import os
import pickle

import pytest
import torch
from support import assert_same, in_arena
from torch.utils.data import DataLoader, _utils, dataloader

import pinlane.torch


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(3), index


class Endless(DataLoader):
    """Keeps one iterator for all epochs, as Ultralytics does, and cannot be hashed."""

    __hash__ = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return dataloader._MultiProcessingDataLoaderIter(self)


@pytest.fixture(autouse=True)
def undone():
    pinlane.torch._profiling.journal._entries.clear()
    yield
    pinlane.torch.uninstall()


def epochs(make, count=2):
    torch.manual_seed(0)
    loader = make()
    return [list(loader) for _ in range(count)], torch.rand(1)


def is_served(loader):
    return all(in_arena(batch[0]) for batch in loader)


def reason_for(name):
    (reason,) = (it.on_torch for it in pinlane.torch.reports() if it.name == name and it.on_torch)
    return reason


@pytest.mark.parametrize(
    ("loader_class", "settings"),
    [
        (DataLoader, {"num_workers": 2, "persistent_workers": True}),
        (DataLoader, {}),
        (Endless, {"num_workers": 2}),
    ],
)
def test_batches_and_draws_are_those_of_stock_torch(loader_class, settings):
    make = functools.partial(loader_class, Noise(), 4, shuffle=True, **settings)
    stock = epochs(make)
    pinlane.torch.install()
    ours = epochs(make)
    assert_same(ours, stock)
    assert in_arena(ours[0][0][0][0]) == bool(settings)
    assert pinlane.torch.reports()[-1].batches == sum(map(len, ours[0]))


def test_it_reaches_a_loader_built_before_and_can_be_undone():
    before = dict(vars(DataLoader)), dict(vars(dataloader._BaseDataLoaderIter)), dict(os.environ)
    loader = DataLoader(Noise(), 4, num_workers=1)
    pinlane.torch.install()
    pinlane.torch.install(memory_limit=1 << 28)
    assert is_served(loader)
    assert b"pinlane" not in pickle.dumps(loader)
    pinlane.torch.uninstall()
    assert not any(in_arena(batch[0]) for batch in loader)
    before[0].update(__slotnames__=vars(DataLoader)["__slotnames__"])
    assert before == (vars(DataLoader), vars(dataloader._BaseDataLoaderIter), os.environ)


def test_undoing_it_lets_an_epoch_finish_and_then_ends_persistent_workers():
    loader = DataLoader(Noise(), 4, num_workers=1, persistent_workers=True)
    pinlane.torch.install()
    batches = iter(loader)
    pinlane.torch.uninstall()
    assert [in_arena(batch[0]) for batch in batches] == [True] * 3
    del batches
    assert not multiprocessing.active_children()
    assert [in_arena(batch[0]) for batch in loader] == [False] * 3


def test_a_dropped_loader_takes_its_workers_and_arenas_along():
    pinlane.torch.install()
    loader = DataLoader(Noise(), 4, num_workers=1, persistent_workers=True)
    assert is_served(loader) and pinlane.torch._install._sessions
    del loader
    gc.collect()
    assert not pinlane.torch._install._sessions and not multiprocessing.active_children()
    assert pinlane.torch.reports()[-1].routes == {"shared": 3}


def test_options_apply_and_bad_ones_change_nothing():
    with pytest.raises(ValueError, match="seeding must be one of"):
        pinlane.torch.install(seeding="sample")
    assert "PINLANE_RUN" not in os.environ
    pinlane.torch.install(seeding="batch")
    alone, helped = (
        epochs(functools.partial(DataLoader, Noise(), 4, num_workers=n), 1) for n in (0, 2)
    )
    assert_same(helped[0], alone[0])


@pytest.mark.parametrize("is_persistent", [True, False])
def test_prefetched_epochs_are_the_same_and_a_loader_that_cannot_have_them_runs(is_persistent):
    settings = {"shuffle": True, "num_workers": 2, "persistent_workers": is_persistent}
    make = functools.partial(DataLoader, Noise(), 4, **settings)
    pinlane.torch.install(seeding="batch")
    plain = epochs(make, 3)
    pinlane.torch.install(seeding="batch", prefetch_epochs=True)
    assert_same(epochs(make, 3), plain)


def test_a_loader_with_its_own_iterator_stays_on_torch_and_the_report_says_why():
    pinlane.torch.install()
    assert not is_served(OwnIterator(Noise(), 4, num_workers=1))
    assert "builds its iterator itself" in reason_for("OwnIterator of Noise")


def test_persistent_workers_that_already_run_stay_on_torch():
    class Early(DataLoader):
        pass

    loader = Early(Noise(), 4, num_workers=1, persistent_workers=True)
    list(loader)
    pinlane.torch.install()
    assert not is_served(loader)
    assert "started before install()" in reason_for("Early of Noise")


def test_code_that_has_patched_torchs_iterator_is_not_bypassed(monkeypatch):
    class Patched(DataLoader):
        pass

    fetch = _utils.fetch._IterableDatasetFetcher.fetch
    doubled = functools.wraps(fetch)(lambda *args: 2 * fetch(*args))
    monkeypatch.setattr(_utils.fetch._IterableDatasetFetcher, "fetch", doubled)
    pinlane.torch.install()
    stream = type("Stream", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: iter([1])})
    assert list(Patched(stream(), None)) == [2]
    assert f"{__file__} has replaced torch's" in reason_for("Patched of Stream")
