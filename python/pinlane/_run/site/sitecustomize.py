"""Python runs this at start-up under `pinlane run`. It installs pinlane once torch is imported.

It imports neither of them early: a program may set variables that torch reads at its import, and
most child processes never need them. It also runs in other Pythons, which may be older.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _AfterTorch:
    """A finder that finds nothing itself. It only learns when an import has finished."""

    # `pinlane.torch` imports torch, and cannot be used until its own import has finished too.
    _WATCHED = ("torch", "pinlane.torch")
    _unfinished = 0

    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if name not in self._WATCHED or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (it.find_spec(name, *args, **kwargs) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._unfinished += 1
            try:
                execute(module)
            finally:
                self._unfinished -= 1
            if not self._unfinished and self in sys.meta_path:
                sys.meta_path.remove(self)
                _install()

        loader.exec_module = exec_module


def _install() -> None:
    import json

    arguments = os.environ.get("PINLANE_RUN")
    if not arguments:
        return
    try:
        from pinlane.torch import install
    except ImportError as error:
        print(f"pinlane: the loaders of {sys.executable} stay on torch: {error}", file=sys.stderr)
    else:
        install(**json.loads(arguments))


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name, and a distribution may have its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_sitecustomize()
