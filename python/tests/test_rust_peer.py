"""Python at one end of a channel, and the Rust library's examples at the other."""

import subprocess

import numpy as np
from support import HERE, PATIENCE

import pinlane


def example(program, name):
    command = ["cargo", "run", "--quiet", "--package", "pinlane", "--example", program, name]
    return subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE, text=True)


def test_it_receives_from_rust(name):
    with example("send", name) as peer, pinlane.Receiver(name, expected_lanes=1) as receiver:
        batches = list(receiver)
    assert peer.returncode == 0
    assert [np.asarray(batch["step"]).item() for batch in batches] == [0, 1, 2, 3, 4]
    assert batches[3]["image"].shape == (16, 3, 224, 224)
    assert (np.asarray(batches[3]["image"]) == 30).all()


def test_it_sends_to_rust(name):
    with example("receive", name) as peer:
        with pinlane.Sender(name, timeout=PATIENCE) as sender:
            sender.send({"image": np.full((2, 3), 9, "u1"), "step": np.int64(7)})
        assert peer.stdout.read() == "step 7: [2, 3], first pixel 9\n"
    assert peer.returncode == 0
