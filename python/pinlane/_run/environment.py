"""The environment variables that put a new Python process's loaders on pinlane."""

import json
import os
from typing import Any

# site/sitecustomize.py reads it. It holds the arguments of `pinlane.torch.install`.
_VARIABLE = "PINLANE_RUN"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def enable(arguments: dict[str, Any]) -> None:
    os.environ[_VARIABLE] = json.dumps(arguments)
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *_other_paths()])


def disable() -> None:
    os.environ.pop(_VARIABLE, None)
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def _other_paths() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _SITE] if paths else []
