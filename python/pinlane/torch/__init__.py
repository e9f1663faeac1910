"""A drop-in for `torch.utils.data.DataLoader`."""

from ._collate import empty
from ._loader import DataLoader

__all__ = ["DataLoader", "empty"]
