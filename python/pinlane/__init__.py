"""Tensors between processes, through shared and pinned memory.

Importing this package imports no torch and touches no GPU. The loader is in `pinlane.torch`.
"""

from ._channel import Receiver, Sender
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
from ._shared_list import SharedList
from ._values import Ragged, Tagged

__all__ = [
    "Arena",
    "ClosedError",
    "Error",
    "PeerDiedError",
    "Ragged",
    "Receiver",
    "Reservation",
    "Sender",
    "SharedList",
    "Tagged",
    "Tensor",
    "__version__",
    "clean",
    "probe",
]
