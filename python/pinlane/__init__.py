"""Tensors between processes, through shared and pinned memory.

Importing this package imports no torch and touches no GPU. The loader is in `pinlane.torch`.
"""

from ._broadcast import Publisher, Replier, Subscriber
from ._channel import Receiver, Replies, Sender
from ._native import (
    Arena,
    ClosedError,
    Error,
    PeerDiedError,
    Reservation,
    Tensor,
    __version__,
    clean,
)
from ._probe import probe
from ._queue import Queue
from ._shared_list import SharedList
from ._values import Ragged, Tagged

__all__ = [
    "Arena",
    "ClosedError",
    "Error",
    "PeerDiedError",
    "Publisher",
    "Queue",
    "Ragged",
    "Receiver",
    "Replier",
    "Replies",
    "Reservation",
    "Sender",
    "SharedList",
    "Subscriber",
    "Tagged",
    "Tensor",
    "__version__",
    "clean",
    "probe",
]
