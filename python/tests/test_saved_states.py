"""States that earlier releases saved must still open, and give the same batches.

Each `fixtures/states-v*.pt` holds, for each case, a state and what followed it. They never change.
For a new version of the format, run this file to write another beside them.
"""

import itertools
import random

import pytest
import torch
from sources import Counter, Made
from support import HERE, assert_same

from pinlane.torch import DataLoader


class Cursor:
    """A sampler that keeps its own place."""

    place = 0

    def __iter__(self):
        while self.place < 11:
            self.place += 1
            yield self.place * 4 % 11
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def seeded():
    """Integers, which unlike floats are the same on every machine."""
    # `torch.randint` gives these numbers too, but not in torch 2.4.
    return [random.getrandbits(32), int(torch.empty((), dtype=torch.int64).random_()) % (1 << 30)]


def shuffled(**options):
    return {"dataset": Made(11, lambda it: (it, seeded())), "shuffle": True, **options}


# How to make each loader, and the batches that it had delivered in its second epoch.
CASES = {
    "seeded by batch": (lambda: shuffled(seeding="batch", num_workers=2), 2),
    "between epochs": (lambda: shuffled(seeding="batch"), None),
    "own generator": (
        lambda: shuffled(
            seeding="batch", generator=torch.Generator(), num_workers=2, persistent_workers=True
        ),
        5,
    ),
    "sampler with state": (lambda: {"dataset": range(11), "sampler": Cursor()}, 3),
    "stream with state": (
        lambda: {"dataset": Counter(15), "num_workers": 2, "persistent_workers": True},
        3,
    ),
}


def make(case):
    return DataLoader(batch_size=2, stateful=True, **CASES[case][0]())


def layout(state):
    """Its keys, at every level that is ours."""
    if isinstance(state, list):
        return [layout(item) for item in state if isinstance(item, dict)]
    return {key: layout(it) for key, it in state.items()} if isinstance(state, dict) else None


def record(case):
    torch.manual_seed(5)
    loader = make(case)
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, CASES[case][1]))
    state = loader.state_dict()
    return state, [list(batches) or list(loader), list(loader)]


def released(case, version):
    return torch.load(HERE / "fixtures" / f"states-v{version}.pt", weights_only=True)[case]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_a_state_of_every_version_resumes(case, version):
    state, epochs = released(case, version)
    loader = make(case)
    loader.load_state_dict(state)
    assert_same([list(loader), list(loader)], epochs)


@pytest.mark.parametrize("case", CASES)
def test_the_format_does_not_change_without_its_version(case):
    state, _ = record(case)
    assert (state["version"], layout(state)) == (2, layout(released(case, 2)[0]))


if __name__ == "__main__":
    states = {case: record(case) for case in CASES}
    version = states["between epochs"][0]["version"]
    with open(HERE / "fixtures" / f"states-v{version}.pt", "xb") as file:
        torch.save(states, file)
