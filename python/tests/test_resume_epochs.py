"""Resuming a loop over several epochs that calls `set_epoch`."""

import random

import pytest
import torch
from sources import Made
from torch.utils import data

from pinlane.torch import DataLoader

EPOCHS = 4


class Unsized:
    """The loader learns of its end only by drawing."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(24), 12)


def distributed():
    return data.DistributedSampler(range(24), 2, 0)


def noisy(index):
    return index + random.random() / 2


def make(sampler=distributed, seeding="batch", **options):
    options |= {"seeding": seeding, "stateful": True}
    return DataLoader(Made(24, noisy), 4, sampler=sampler(), **options)


def train(loader, first, states=None):
    epochs = []
    for epoch in range(first, EPOCHS):
        loader.sampler.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch.tolist())
            if states is not None:
                states[epoch, len(epochs[-1])] = loader.state_dict()
        if states is not None:
            states[epoch, "after"] = loader.state_dict()
        assert loader.sampler.epoch == epoch
    return epochs


@pytest.mark.parametrize("sampler", [distributed, Unsized])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True, "prefetch_epochs": True},
    ],
)
def test_a_loop_resumes_at_the_saved_epoch_or_after_its_last_batch(sampler, options):
    torch.manual_seed(0)
    want = train(make(sampler, **options), 0, states := {})
    for place, first, rest in [
        (2, 1, [want[1][2:]]),
        (3, 1, [[]]),
        (3, 2, []),
        ("after", 2, []),
    ]:
        loader = make(sampler, **options)
        loader.load_state_dict(states[1, place])
        assert train(loader, first) == rest + want[2:], (place, first)


def test_the_epoch_may_be_set_before_loading():
    want = train(make(), 0, states := {})
    loader = make()
    loader.sampler.set_epoch(2)
    loader.load_state_dict(states[1, 3])
    assert [batch.tolist() for batch in loader] == want[2]


def test_a_sampler_that_is_not_told_takes_the_saved_epoch():
    want = train(used := make(), 0, states := {})
    for loader in (make(), used):
        loader.load_state_dict(states[1, 1])
        assert [batch.tolist() for batch in loader] == want[1][1:]


@pytest.mark.parametrize("sampler", [distributed, Unsized])
@pytest.mark.parametrize("skips", [False, True])
def test_another_epoch_is_refused_while_batches_are_left(sampler, skips):
    want = train(make(sampler), 0, states := {})
    loader = make(sampler)
    loader.load_state_dict(states[1, 2])
    with pytest.raises(ValueError, match=r"epoch 1, after 2 batches.* set_epoch\(2\)"):
        train(loader, 2)
    assert loader.sampler.epoch == 2
    if skips:
        loader.sampler.set_epoch(1)
        iter(loader)
        assert train(loader, 2) == want[2:]
    else:
        assert train(loader, 1) == [want[1][2:], *want[2:]]


@pytest.mark.parametrize(("saved", "loading"), [("batch", "worker"), ("worker", "batch")])
def test_a_state_of_another_seeding_is_refused(saved, loading):
    with pytest.raises(ValueError, match=f"pass seeding='{saved}'"):
        make(seeding=loading).load_state_dict(make(seeding=saved).state_dict())


def test_a_whole_checkpoint_is_not_taken_for_a_state():
    with pytest.raises(ValueError, match=r"not a loader's state.*'model'.*state_dict\(\)"):
        make().load_state_dict({"model": {}, "loader": make().state_dict()})
