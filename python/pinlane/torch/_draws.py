"""One epoch of a sampler's indices, drawn so that an interrupt loses none."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

from .._interrupts import came_from_callee, is_interrupt
from . import _random
from ._sampling import Sampling

ENDED: Any = object()


class Draws:
    def __init__(self, sampling: Sampling, private: _random.PrivateGlobals, first: int = 0) -> None:
        """`first` is the number of the batch that the sampler will give first."""
        self.starts: dict[str, Any] = {}
        """The state of each generator before the sampler first drew from it."""
        self._sampling, self._private, self._first = sampling, private, first
        self._watched = self._generators_to_watch()
        self._before_first: dict[str, Any] = {}
        """The generators' states, from just before the first draw until it has been noted."""
        # Numbered indices. The latest stays, so that it tells how many have been drawn.
        self._backlog: deque[tuple[int, Any]] = deque([(first - 1, ENDED)])
        self._source: list[Iterator[Any]] = []
        """The sampler's iterator, once it has been asked for."""
        self._numbered: Iterator[tuple[int, Any]] | None = None
        self._is_exhausted = False
        self._killed_by: str | None = None
        self._is_steady = False
        """Whether the next draw takes no more than the sampler's next item."""

    def _generators_to_watch(self) -> dict[str, Any]:
        """Those that it takes to draw the epoch again."""
        if not self._sampling.is_repeatable:
            return {}
        return {"torch": _random.GLOBALS["torch"], **self._sampling.own_generators}

    def begin(self) -> "Draws":
        """Stands for torch's `iter()`, which reaches a batched sampler only at the first draw."""
        if not self._sampling.is_batched:
            before = _random.snapshot(self._watched)
            self._open()
            self._note_starts(before)
        return self

    def _open(self) -> Iterator[tuple[int, Any]]:
        if not self._source:
            self._extend(self._source, map(iter, [self._sampling.source]))
        indices = self._sampling.batched(self._opened(self._source[0]))
        self._numbered = enumerate(indices, self._first)
        return self._numbered

    def _opened(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return iterator

    def _close(self) -> None:
        self._numbered, self._source = None, []

    def _extend(self, store: Any, items: Iterator[Any]) -> None:
        """One native call runs the sampler and stores, so no signal handler runs in between."""
        try:
            store.extend(items)
        except BaseException as error:
            self._note_failure(error)
            raise

    def _note_failure(self, error: BaseException) -> None:
        if came_from_callee(error) and not self._survives(error):
            self._killed_by = type(error).__name__

    def _note_starts(self, before: dict[str, Any]) -> None:
        after = _random.snapshot(self._watched)
        self.starts = {k: v for k, v in before.items() if v != after[k]} | self.starts

    @property
    def drawn(self) -> int:
        return self._backlog[-1][0] + 1

    def get(self, number: int) -> Any:
        """A batch's indices, or `ENDED`. The same number may be asked again, but no lower one."""
        backlog, numbered = self._backlog, self._numbered
        if self._is_steady and numbered and backlog[-1][0] + 1 == number and not self._killed_by:
            # `_draw`, without the calls that a small batch would notice.
            try:
                backlog.extend(islice(numbered, 1))
            except BaseException as error:
                self._note_failure(error)
                raise
            if backlog[-1][0] < number:
                self._is_exhausted = True
                return ENDED
        while backlog[0][0] < number:
            if len(backlog) > 1:
                backlog.popleft()
            elif not self._draw():
                return ENDED
        return backlog[0][1]

    def check_complete(self) -> None:
        """Call it at the end of the indices."""
        if self._killed_by and not self._sampling.is_repeatable:
            raise RuntimeError(
                f"{self._killed_by} ended the sampler ({self._sampling.kind}) after {self.drawn} "
                "batches, so the epoch is not complete. Call iter() for a new epoch; with "
                "stateful=True, load the loader's state_dict() first to get the rest of this one"
            )

    def _draw(self) -> bool:
        """Adds the next indices to the backlog, if there are any."""
        if self._killed_by:
            if not self._sampling.is_repeatable:
                return False
            self._draw_again()
        is_first = self._backlog[-1][0] < self._first
        draw = self._draw_first if is_first else self._advance
        if self._private and (is_first or self._sampling.may_use_globals_later):
            return self._private.call(draw)
        self._is_steady = type(self) is Draws and not (is_first or self._before_first)
        return draw()

    def _draw_first(self) -> bool:
        # An interrupted try may have run an `__iter__` that draws at once.
        has_run = self._source and not isinstance(self._source[0], GeneratorType)
        before = (has_run and self._before_first) or _random.snapshot(self._watched)
        self._before_first = before
        try:
            return self._advance()
        finally:
            if self._killed_by and self._sampling.is_repeatable:
                _random.restore(self._watched, before)

    def _advance(self) -> bool:
        backlog = self._backlog
        latest = backlog[-1]
        self._extend(backlog, islice(self._numbered or self._open(), 1))
        if backlog[-1] is latest:
            self._is_exhausted = True
            return False
        if self._before_first:
            self._note_first()
        return True

    def _note_first(self) -> None:
        before = self._before_first
        self._note_starts(before)
        # A generator of the sampler's own may come into use at any later draw.
        own = {name: it for name, it in before.items() if name in self._sampling.own_generators}
        self.starts, self._before_first = own | self.starts, {}

    def _survives(self, error: BaseException) -> bool:
        """Whether the sampler can go on, as an iterator of the user's own class may."""
        level = error.__traceback__
        callee = level and level.tb_next and level.tb_next.tb_frame.f_code.co_name
        return callee == "__next__" and not (self._sampling.is_batched or is_interrupt(error))

    def _draw_again(self) -> None:
        """Brings a new iterator to where an exception ended the old one."""
        self._close()
        if self.drawn:
            if self._before_first:
                self._note_first()
            with _random.preserved(_random.GLOBALS):
                _random.restore(self._watched, self.starts)
                deque(islice(self._open(), self.drawn), maxlen=0)
        self._killed_by = None
