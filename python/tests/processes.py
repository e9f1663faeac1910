"""Child processes that end with their test."""

import multiprocessing
import os
import signal

import psutil
import torch
from support import PATIENCE, eventually


def _run(function, arguments):
    torch.set_num_threads(1)
    function(*arguments)


class Children:
    """Kills whatever still runs when the `with` ends."""

    def __init__(self, method="fork"):
        self._context, self._started = multiprocessing.get_context(method), []

    def start(self, function, *arguments):
        child = self._context.Process(target=_run, args=(function, arguments))
        child.start()
        self._started.append(child)
        return child

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for child in self._started:
            child.kill()
            child.join()


def succeed(*children):
    for child in children:
        child.join(PATIENCE)
    assert [child.exitcode for child in children] == [0] * len(children)


def stop(child, by_itself=False):
    if not by_itself:
        os.kill(child.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
