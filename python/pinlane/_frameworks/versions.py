"""Which releases of each framework are accepted, and what is said about the others."""

import functools
import importlib
import re
from importlib import metadata
from typing import NamedTuple


class Framework(NamedTuple):
    distribution: str
    oldest: tuple[int, int]
    next_major: int
    hooks: tuple[str, ...]
    """What we rely on, as `module:attribute`. A release that has moved one is refused."""
    torch: str | None = None
    """The torch to advise, where it does not import on every one that we support."""


FRAMEWORKS = {
    "accelerate": Framework(
        "accelerate",
        (1, 0),
        2,
        ("accelerate:Accelerator.prepare_data_loader", "accelerate.data_loader:DataLoaderAdapter"),
    ),
    "fastai": Framework(
        "fastai",
        (2, 8),
        3,
        ("fastai.data.load:_loaders", "fastai.data.core:DataLoaders.new_empty"),
        torch="2.4.1 and 2.11.0",
    ),
    "torch_frame": Framework("pytorch-frame", (0, 3), 1, ("torch_frame.data:DataLoader",)),
    "transformers": Framework(
        "transformers", (4, 57), 6, ("transformers.trainer:skip_first_batches",)
    ),
}


def require(name: str) -> None:
    """Raises `ImportError` unless `pinlane.<name>` can work with what is installed."""
    framework = FRAMEWORKS[name]
    major, minor = framework.oldest
    wanted = f"{framework.distribution}>={major}.{minor},<{framework.next_major}"
    cure = f"pip install '{wanted}'"
    try:
        version = metadata.version(framework.distribution)
    except metadata.PackageNotFoundError:
        message = f"pinlane.{name} needs {framework.distribution}, which is not installed: {cure}"
        raise ModuleNotFoundError(message, name=name) from None
    found = f"{framework.distribution} {version}"
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not framework.oldest <= release < (framework.next_major,):
        raise ImportError(f"pinlane.{name} does not support {found}: {cure}")
    for hook in framework.hooks:
        module_name, path = hook.split(":")
        try:
            module = importlib.import_module(module_name)
        except Exception as error:
            import torch

            advice = f" It is known to work with torch {framework.torch}." * bool(framework.torch)
            raise ImportError(
                f"pinlane.{name} needs {found}, which does not import with torch "
                f"{torch.__version__} ({type(error).__name__}: {error}).{advice}"
            ) from error
        try:
            functools.reduce(getattr, path.split("."), module)
        except AttributeError:
            raise ImportError(
                f"pinlane.{name} does not support {found}, which has no {module_name}.{path}: "
                f"upgrade pinlane, or install another release of {wanted}"
            ) from None
