"""What the tests of the frameworks share."""

import contextlib
import io
import runpy

import torch
from torch.utils.data import IterableDataset

OPTIONS = {"memory_limit": 1 << 28, "backing": "memfd", "on_worker_death": "respawn"}


def run_example(name):
    """In this process, which has imported the framework already. Returns its comparisons."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_module(name, run_name="__main__")
    return output.getvalue().count("equal to the stock loader's")


def carried(stats):
    """How many batches came through an arena."""
    return sum(stats["routes"].values())


def options_of(loader):
    """Those in force, and not the attributes that only describe them."""
    return {name: getattr(loader._pinlane.options, name) for name in OPTIONS}


def numbers(batches):
    return [batch.tolist() for batch in batches]


class Counting(IterableDataset):
    """Shares 0 to 39 among the workers."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 40, worker.num_workers))
