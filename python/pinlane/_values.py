"""The values of a batch that Python has no type for."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True, eq=False)
class Ragged:
    """A table whose cells are slices of `values`, cut by the int64 `offsets`.

    In a `"nested"` one, cell (i, j) is `values[offsets[k]:offsets[k + 1]]` with `k = i * cols + j`.
    In an `"embedding"` it is `values[i, offsets[j]:offsets[j + 1]]`.
    """

    kind: Literal["nested", "embedding"]
    rows: int
    cols: int
    values: Any
    offsets: Any


@dataclass(frozen=True, slots=True)
class Tagged:
    """A value with a tag that tells the consumer what to make of it."""

    tag: str
    value: Any


Adapted = tuple[Any, str, int] | Tagged | None
"""What a packer makes of an object that is not built in.

The tuple is an array that offers the buffer protocol or DLPack, the name of the type that it is to
arrive as, and the address of what it may share with another array, or 0.
"""
