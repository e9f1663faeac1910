"""Datasets and samplers for the tests. They are here so that spawned workers can import them."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def draws():
    return [random.random(), float(np.random.random()), torch.rand(()).item()]


def unchanged(batch):
    return batch


class Made(Dataset):
    """Sample `i` is `make(i)`."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noisy(index):
    """All that depends on the worker."""
    info = get_worker_info()
    return index, draws(), [info.id, info.num_workers, info.seed] if info else [-1]


def augmented(index):
    return index, draws()


def filled(index, size=1024):
    return torch.full((size,), index, dtype=torch.int32)


class Shards(IterableDataset):
    """Worker `w` yields `lengths[w]` samples."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return (noisy(100 * worker + at) for at in range(self.lengths[worker]))


class Counter(IterableDataset):
    """Shards `range(length)`, and can tell its place. `visit` sees each sample that is read."""

    def __init__(self, length, visit=unchanged):
        self.length, self.visit, self.place, self.epoch = length, visit, 0, 0

    def __iter__(self):
        info = get_worker_info()
        own = range(info.id, self.length, info.num_workers) if info else range(self.length)
        while self.place < len(own):
            self.place += 1
            yield self.visit(own[self.place - 1]) + 1000 * self.epoch
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.place, self.epoch = state["place"], state["epoch"]


class Killer:
    """Kills the process that first asks for one of these indices, or every one that does."""

    def __init__(self, directory, *indices, make=unchanged, always=False):
        self.directory, self.indices, self.make = Path(directory), indices, make
        self.always = always

    def __call__(self, index):
        mark = self.directory / f"killed-at-{index}"
        if index in self.indices and (self.always or not mark.exists()):
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.make(index)


class Gate:
    """Holds up whoever asks for `index` until `open` is called."""

    def __init__(self, directory, index, make=unchanged):
        self.index, self.make = index, make
        self.reached, self._opened = Path(directory) / "reached", Path(directory) / "opened"

    def __call__(self, index):
        if index == self.index:
            self.reached.touch()
            while not self._opened.exists():
                time.sleep(0.005)
        return self.make(index)

    def open(self):
        self._opened.touch()
