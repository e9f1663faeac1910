"""Leaving a file descriptor with a queue's maker, so that it outlives the process that sent it.

Only Linux needs this: elsewhere torch shares a tensor by name. The maker reads datagrams, which no
stopped or killed sender can leave half written. Each holds the secret, a verb, a token and one
descriptor: the one to keep, or a socket on which to hand it back.
"""

import hmac
import os
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

_KEEP, _CLAIM = b"k", b"c"
_RANDOM_BYTES = 16

# This process's own depot. A forked child closes all of it, or the maker's death would go unseen.
_served: list[tuple["Depot", socket.socket]] = []
_kept: dict[bytes, int] = {}


@dataclass(frozen=True)
class Depot:
    """The address of the thread that keeps descriptors."""

    address: str
    secret: bytes

    @staticmethod
    def of_this_process() -> "Depot | None":
        if sys.platform != "linux":
            return None
        if not _served:
            # An abstract address leaves no file behind.
            depot = Depot(f"\0pinlane-depot-{os.urandom(8).hex()}", os.urandom(_RANDOM_BYTES))
            inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            inbox.bind(depot.address)
            _served.append((depot, inbox))
            arguments = inbox, depot.secret
            threading.Thread(None, _serve, "pinlane-depot", arguments, daemon=True).start()
        return _served[0][0]

    def keep(self, descriptor: int) -> "Ticket":
        ticket = Ticket(self, os.urandom(_RANDOM_BYTES))
        self.send(_KEEP + ticket.token, descriptor)
        return ticket

    def send(self, request: bytes, descriptor: int) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(None)
            link.connect(self.address)
            socket.send_fds(link, [self.secret + request], [descriptor])


@dataclass(frozen=True)
class Ticket:
    """Claims a kept descriptor, once. It has the interface of `multiprocessing`'s `DupFd`."""

    depot: Depot
    token: bytes

    def detach(self) -> int:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self.depot.send(_CLAIM + self.token, theirs.fileno())
            ours.settimeout(None)
            descriptors = socket.recv_fds(ours, 1, 1)[1]
        if not descriptors:
            raise OSError(
                "a shared tensor in this item is lost: the process that made the queue has ended, "
                "or it or this process has run out of file descriptors"
            )
        return descriptors[0]


def _serve(inbox: socket.socket, secret: bytes) -> None:
    inbox.settimeout(None)
    while True:
        message, descriptors, _, _ = socket.recv_fds(inbox, 2 * _RANDOM_BYTES + 1, 1)
        given, request = message[:_RANDOM_BYTES], message[_RANDOM_BYTES:]
        verb, token = request[:1], request[1:]
        if descriptors and hmac.compare_digest(given, secret):
            os.set_inheritable(descriptors[0], False)
            if verb == _KEEP:
                _kept[token] = descriptors.pop()
            elif token in _kept:
                _hand_back(_kept.pop(token), descriptors.pop())
        for descriptor in descriptors:
            os.close(descriptor)


def _hand_back(kept: int, claimant: int) -> None:
    with suppress(OSError), socket.socket(fileno=claimant) as link:
        socket.send_fds(link, [_CLAIM], [kept])
    os.close(kept)


def _close_in_child() -> None:
    while _served:
        _served.pop()[1].close()
    while _kept:
        os.close(_kept.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
