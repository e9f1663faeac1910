"""A drop-in for `torch.utils.data.DataLoader`."""

from . import _floor  # noqa: F401
from ._cached import Cached
from ._collate import empty
from ._loader import DataLoader, StatefulDataLoader

__all__ = ["Cached", "DataLoader", "StatefulDataLoader", "empty"]
