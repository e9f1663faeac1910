"""A drop-in for `torch.utils.data.DataLoader`."""

from . import _floor  # noqa: F401
from ._cached import Cached
from ._collate import empty
from ._install import install, uninstall
from ._loader import DataLoader, StatefulDataLoader
from ._profiling.journal import reports
from ._profiling.report import Report

__all__ = [
    "Cached",
    "DataLoader",
    "Report",
    "StatefulDataLoader",
    "empty",
    "install",
    "reports",
    "uninstall",
]
