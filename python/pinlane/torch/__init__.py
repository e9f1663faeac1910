"""A drop-in for `torch.utils.data.DataLoader`."""

from . import _floor  # noqa: F401
from ._cached import Cached
from ._collate import empty
from ._install import install, uninstall
from ._loader import DataLoader, StatefulDataLoader
from ._profiling.journal import reports
from ._profiling.report import Report
from ._server import serve
from ._shared_loader import SharedLoader

__all__ = [
    "Cached",
    "DataLoader",
    "Report",
    "SharedLoader",
    "StatefulDataLoader",
    "empty",
    "install",
    "reports",
    "serve",
    "uninstall",
]
