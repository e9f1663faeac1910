"""One epoch of a sampler's indices, recorded so that another process can take it up.

A sampler whose state moves with every draw is taken to hold its place, and resumes from a
snapshot. Any other is saved as the epoch found it, and its indices are drawn again.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any, NamedTuple

from . import _random
from ._draws import Draws
from ._sampling import Sampling, rank
from ._user_state import (
    Pickled,
    checksum_of_indices,
    has_state,
    is_same,
    load_state,
    pickled_state,
    state_before_use,
    undo_restart,
)

# A larger state is not taken after every batch, but so seldom that a batch costs this much. The
# batches since the last snapshot are then drawn again.
_BYTES_PER_BATCH = 64 << 10


class _Snapshot(NamedTuple):
    at: int
    checksum: int
    sampler: Pickled | None
    iterator: Pickled | None
    is_last: bool = False
    """The batch was short, so the sampler has run out and may have reset itself."""


class _Record(NamedTuple):
    """Replaced as a whole, since a signal handler may ask for a state at any moment."""

    drawn: int
    checksum: int
    snapshots: tuple[_Snapshot, ...] = ()
    sampler_moves: bool | None = None
    iterator_moves: bool | None = None


def _has_moved(so_far: bool | None, old: Pickled | None, new: Pickled | None) -> bool:
    if so_far is False or old is None or new is None or old.pieces == new.pieces:
        return False
    # The pickle of a storage holds its address.
    has_storages = any(b"torch.storage" in piece for piece in new.pieces)
    return not (has_storages and is_same(old.load(), new.load()))


def _loads(state: Pickled | None) -> Any:
    return state and state.load()


class RecordedDraws(Draws):
    def __init__(
        self,
        sampling: Sampling,
        private: _random.PrivateGlobals,
        may_be_spent: bool = False,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """`may_be_spent`: the sampler was loaded with a state from the end of another epoch."""
        super().__init__(sampling, private, saved["at"] if saved else 0)
        self.settled: Callable[[], int] = lambda: 0
        """No state will be asked for that has fewer batches delivered."""
        self._may_be_spent, self._saved = may_be_spent, saved
        self._record = _Record(self._first, saved["checksum_at"] if saved else 0)
        self._epochs = sampling.epochs()
        self._opening = state_before_use(sampling.stateful)
        self._opening_iterator: Pickled | None = None
        self._iterator: Any = None

    def _generators_to_watch(self) -> dict[str, Any]:
        return super()._generators_to_watch() or self._sampling.generators

    def _opened(self, iterator: Any) -> Iterator[Any]:
        self._iterator = iterator
        saved, self._saved = self._saved, None
        if saved and saved["at"]:
            undo_restart(self._sampling.stateful, iterator, saved["state"])
        if saved and saved["iterator"] is not None:
            if not has_state(iterator):
                raise ValueError(
                    "the state holds that of the sampler's iterator, and this one has no "
                    "load_state_dict"
                )
            iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
        if iterator is not self._sampling.source:
            self._opening_iterator = state_before_use(iterator)
        if saved and saved["at"]:
            first = _Snapshot(
                self._first,
                saved["checksum_at"],
                self._opening,
                self._opening_iterator,
                saved["over"],
            )
            self._record = _Record(self._first, first.checksum, (first,), *saved["moves"])
        elif not isinstance(iterator, GeneratorType) and self.drawn == 0:
            # A generator's code has not run yet, so its first draw says nothing of its state.
            first = _Snapshot(
                0, 0, state_before_use(self._placed, self._opening), self._opening_iterator
            )
            self._record = _Record(0, 0, (first,) if first.sampler or first.iterator else ())
        return iter(()) if saved and saved["over"] else iterator

    @property
    def _placed(self) -> Any:
        """The sampler whose state may hold the place. Any around it may hold indices back."""
        sampling = self._sampling
        return sampling.stateful if sampling.stateful is sampling.source else None

    def _draw_first(self) -> bool:
        source = self._sampling.source
        if not self._source or inspect.isgeneratorfunction(getattr(source, "__iter__", None)):
            # Only now does the sampler's code begin to run.
            self._epochs = self._sampling.epochs()
        has_drawn = super()._draw_first()
        if not has_drawn and self._may_be_spent:
            self._close()
            self._is_exhausted = self._may_be_spent = False
            has_drawn = self._advance()
        return has_drawn

    def get(self, number: int) -> Any:
        index = super().get(number)
        self._update_record()
        return index

    def _draw(self) -> bool:
        self._update_record()
        return super()._draw()

    def _update_record(self) -> None:
        (number, index), record = self._backlog[-1], self._record
        if record.drawn > number:
            return
        if self._before_first:
            self._note_first()
        record = _Record(number + 1, checksum_of_indices(index, record.checksum), *record[2:])
        last = record.snapshots[-1] if record.snapshots else None
        states = (last.sampler, last.iterator) if last else ()
        size = sum(state.size for state in states if state)
        is_first = number == self._first
        if is_first or (last and record.drawn > last.at + size // _BYTES_PER_BATCH):
            record = self._with_snapshot(record, last, index)
        self._record = record

    def _with_snapshot(self, record: _Record, last: _Snapshot | None, index: Any) -> _Record:
        sampling, iterator = self._sampling, self._iterator
        earlier = last or _Snapshot(0, 0, self._opening, self._opening_iterator)
        new = _Snapshot(
            record.drawn,
            record.checksum,
            pickled_state(self._placed, earlier.sampler),
            None if iterator is sampling.source else pickled_state(iterator, earlier.iterator),
            sampling.is_batched and len(index) < sampling.index_sampler.batch_size,
        )
        if last:
            record = record._replace(
                sampler_moves=_has_moved(record.sampler_moves, last.sampler, new.sampler),
                iterator_moves=_has_moved(record.iterator_moves, last.iterator, new.iterator),
            )
        stands_still = record.sampler_moves is record.iterator_moves is False
        if (stands_still and not self._first) or not (new.sampler or new.iterator):
            return record._replace(snapshots=())
        snapshots, settled = (*record.snapshots, new), self.settled()
        while len(snapshots) > 1 and snapshots[1].at <= settled:
            snapshots = snapshots[1:]
        return record._replace(snapshots=snapshots)

    def ends_at(self, delivered: int) -> bool:
        """Whether the epoch is known to have no more batches than these."""
        if self._is_exhausted:
            return delivered == self.drawn
        sampling = self._sampling
        with suppress(TypeError, NotImplementedError):
            return sampling.has_plain_length and delivered == len(sampling.index_sampler)
        return False

    def unrecorded_generators(self) -> dict[str, Any]:
        """What the generators were, while the first draw is under way or not recorded."""
        if self._record.drawn > self._first:
            return {}
        return self._before_first or (self.starts if self.drawn > self._first else {})

    def save(self, delivered: int) -> dict[str, Any]:
        """The sampler's place after `delivered` batches."""
        record = self._record
        snapshot = _Snapshot(0, 0, self._opening, self._opening_iterator)
        if record.sampler_moves or record.iterator_moves or self._first:
            usable = [it for it in record.snapshots if 0 < it.at <= delivered]
            snapshot = usable[-1] if usable else snapshot
        is_current = snapshot.at and (record.sampler_moves or not record.iterator_moves)
        return {
            "state": _loads(snapshot.sampler if is_current else self._opening),
            "iterator": _loads(snapshot.iterator),
            "moves": [bool(record.sampler_moves), bool(record.iterator_moves)],
            "at": snapshot.at,
            "checksum_at": snapshot.checksum,
            "over": snapshot.is_last,
            "drawn": record.drawn,
            "exhausted": self._is_exhausted,
            "generators": self.starts,
            "epochs": self._epochs,
            # One rank's state may be loaded on all, which draw other indices.
            "checksum": [rank(), self._sampling.world_size, record.checksum],
        }

    @classmethod
    def resume(
        cls,
        sampling: Sampling,
        private: _random.PrivateGlobals,
        saved: dict[str, Any],
        delivered: int,
        has_gaps: bool,
    ) -> "RecordedDraws":
        """Draws again what had been drawn, and leaves every generator as it finds it."""
        with _random.preserved(sampling.generators):
            if sampling.stateful is not None and saved["state"] is not None:
                load_state(sampling.stateful, copy.deepcopy(saved["state"]))
            _random.restore(sampling.generators, saved["generators"])
            sampling.set_epochs(saved["epochs"])
            may_be_spent = sampling.stateful is not None and not saved["at"]
            draws = cls(sampling, _random.PrivateGlobals(), may_be_spent, saved)
            draws.settled = lambda: delivered
            draws.begin()
            if draws._numbered is None and saved["at"]:
                draws._open()
            draws.get(min(delivered, saved["drawn"]) - 1)
            while draws.drawn < saved["drawn"] + saved["exhausted"] and draws._draw():
                pass
            draws._update_record()
        if draws.drawn < delivered:
            raise ValueError(
                f"the state has {delivered} batches delivered, "
                f"but the sampler now ends after {draws.drawn}"
            )
        *shard, checksum = saved["checksum"]
        is_checkable = shard == [rank(), sampling.world_size] and checksum is not None
        is_needed = has_gaps or saved["at"] < delivered
        if is_checkable and is_needed and checksum != draws._record.checksum:
            raise ValueError(
                f"the sampler ({sampling.kind}) did not repeat the indices that it drew before the "
                "state was saved, so samples would be lost or repeated. Give it the same "
                "arguments, and a generator of its own as an attribute or a state_dict that holds "
                "its place"
            )
        draws._private, draws.starts = private, draws.starts | saved["generators"]
        return draws
