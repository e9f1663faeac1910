"""Random generators of every library, and their states as plain data."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

_T = TypeVar("_T")
GLOBALS: dict[str, Any] = {"torch": torch.default_generator, "random": random}
_TYPES: tuple[type, ...] = (torch.Generator, random.Random)
if numpy:
    GLOBALS["numpy"] = numpy.random
    _TYPES += (numpy.random.RandomState, numpy.random.Generator)


def is_generator(obj: object) -> bool:
    return isinstance(obj, _TYPES) and not isinstance(obj, random.SystemRandom)


def global_name(generator: object) -> str | None:
    return next((name for name, it in GLOBALS.items() if it is generator), None)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy:
        # Without the third word, NumPy would draw the very numbers that `random` does.
        numpy.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1))


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def snapshot(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(_get(generator)) for name, generator in generators.items()}


def raw_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Cheaper than a snapshot, but good only for `restore`."""
    return {name: _get(generator) for name, generator in generators.items()}


def unchanged_since(states: Mapping[str, Any], generators: Mapping[str, Any]) -> dict[str, Any]:
    now = snapshot(generators)
    return {name: it for name, it in generators.items() if now[name] == states[name]}


def restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        _set(generators[name], states[name])


@contextmanager
def preserved(generators: Mapping[str, Any]) -> Iterator[None]:
    """Undoes whatever is drawn inside."""
    states = raw_states(generators)
    try:
        yield
    finally:
        restore(generators, states)


class PrivateGlobals:
    """Saved states of the global generators, which a resumed loader draws from in their place.

    Loading a state leaves the process's generators alone. If the script restores one itself, or
    draws from it, the loader uses the real one as it always does. While nothing touches it, the
    loader goes on from the saved state, as it would have without the break.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        generators = {name: it for name, it in GLOBALS.items() if name in (saved or ())}
        self._real = snapshot(generators)
        with preserved(generators):
            restore(generators, saved or {})
            states = snapshot(generators)
        self._states = {name: it for name, it in states.items() if it != self._real[name]}

    def __bool__(self) -> bool:
        return bool(self._states)

    def states(self) -> dict[str, Any]:
        """Those that still stand in for the real ones."""
        real = snapshot({name: GLOBALS[name] for name in self._states})
        self._states = {k: v for k, v in self._states.items() if real[k] == self._real[k]}
        return self._states

    def call(self, function: Callable[[], _T]) -> _T:
        """If an interrupt cuts this short, the real generators go on from the saved states."""
        generators = {name: GLOBALS[name] for name in self.states()}
        restore(generators, self._states)
        try:
            return function()
        finally:
            self._states = snapshot(generators)
            restore(generators, self._real)
