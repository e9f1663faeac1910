"""How the end of a process that has not closed its ends looks to its peers."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from support import PATIENCE, Children, on_linux, succeed

import pinlane

pytestmark = on_linux

_kept = []

PROGRAM = """
import multiprocessing, sys, pinlane

def send(name):
    global sender
    sender = pinlane.Sender(name)
    sender.send("late")

# A fork server's child runs this as it imports the main module, before it starts.
if __name__ != "__main__":
    early = pinlane.Sender(sys.argv[1])
    early.send("early")
else:
    child = multiprocessing.get_context(sys.argv[2]).Process(target=send, args=sys.argv[1:2])
    child.start()
    child.join()
"""


def keep(end):
    _kept.append(end)
    return end


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_that_returns_has_closed_its_senders(name, method, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    want = ["late"] if method == "fork" else ["early", "late"]
    with pinlane.Receiver(name, expected_lanes=len(want)) as receiver:
        subprocess.run([sys.executable, program, name, method], check=True, timeout=PATIENCE)
        assert sorted(receiver) == want


@pytest.mark.parametrize(
    ("finish", "error"),
    [
        (lambda: None, pinlane.ClosedError),
        (lambda: 1 / 0, pinlane.ClosedError),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), pinlane.PeerDiedError),
    ],
    ids=["return", "exception", "kill"],
)
def test_only_a_kill_is_a_death_as_in_a_plain_script(name, finish, error):
    def publish():
        publisher = keep(pinlane.Publisher(name))
        publisher.wait_for_subscribers(1, PATIENCE)
        publisher.send(1)
        finish()

    with Children() as children:
        children.start(publish)
        with pinlane.Subscriber(name) as subscriber:
            assert subscriber.recv(PATIENCE) == 1
            with pytest.raises(error):
                subscriber.recv(PATIENCE)


def test_a_thread_may_still_send_and_the_parents_ends_stay_open(name):
    def send_from_a_thread():
        sender = keep(pinlane.Sender(name))

        def send():
            threading.main_thread().join()
            sender.send("thread")

        threading.Thread(target=send).start()

    with pinlane.Receiver(name, expected_lanes=2) as receiver, Children() as children:
        with pinlane.Sender(name) as sender:
            succeed(children.start(send_from_a_thread))
            sender.send("parent")
        assert sorted(receiver) == ["parent", "thread"]
