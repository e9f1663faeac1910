"""Random generators of every library, and their states as plain data."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

GLOBALS: dict[str, Any] = {"torch": torch.default_generator, "random": random}
_TYPES: tuple[type, ...] = (torch.Generator, random.Random)
if numpy:
    GLOBALS["numpy"] = numpy.random
    _TYPES += (numpy.random.RandomState, numpy.random.Generator)


def is_generator(obj: object) -> bool:
    return isinstance(obj, _TYPES) and not isinstance(obj, random.SystemRandom)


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


def restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        _set(generators[name], states[name])


@contextmanager
def preserved(generators: Mapping[str, Any]) -> Iterator[None]:
    """Undoes whatever is drawn inside."""
    states = {name: _get(generator) for name, generator in generators.items()}
    try:
        yield
    finally:
        restore(generators, states)
