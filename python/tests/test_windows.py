"""The package where there is no fork. Spawning is slow, so each test starts few workers."""

import multiprocessing
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same

import pinlane
from pinlane.torch import DataLoader

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")


class Pictures(torch.utils.data.Dataset):
    def __init__(self, fatal=None):
        self.fatal = fatal

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == self.fatal:
            os._exit(3)
        return {"image": torch.full((3, 64, 64), index / 2), "label": index, "name": str(index)}


def test_persistent_workers_deliver_what_torch_does():
    expected = list(torch.utils.data.DataLoader(Pictures(), batch_size=4))
    loader = DataLoader(Pictures(), batch_size=4, num_workers=2, persistent_workers=True)
    for _ in range(2):
        assert_same(list(loader), expected)


def test_a_workers_death_is_an_error_that_names_it():
    with pytest.raises(RuntimeError, match=r"worker 0 .*exit code 3"):
        list(DataLoader(Pictures(fatal=9), batch_size=4, num_workers=1))


def send_and_wait(name):
    with pinlane.Sender(name) as sender:
        sender.send(np.arange(100_000))
        threading.Event().wait()


def test_a_tensor_outlives_its_killed_sender(name):
    with pinlane.Receiver(name) as receiver:
        child = multiprocessing.Process(target=send_and_wait, args=(name,), daemon=True)
        child.start()
        tensor = receiver.recv(PATIENCE)
        child.kill()
        with pytest.raises(pinlane.PeerDiedError):
            receiver.recv(PATIENCE)
        child.join()
    assert_same(np.asarray(tensor), np.arange(100_000))


def test_ctrl_c_ends_a_wait(name):
    with pinlane.Receiver(name) as receiver, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        receiver.recv()


def test_the_probe_says_windows():
    assert pinlane.probe()["platform"] == "windows"
