"""Finds accesses to one place by two warps, or two blocks, that nothing orders."""

import numpy as np

from .errors import RaceError


class History:
    """Which party has read each cell of some memory, and which has written it.

    A race shows whichever of its two accesses the interpreter happens to make first. `cells` is an
    index [n, cells of one access], and `parties` [n] numbers those who access them from zero.
    """

    def __init__(self, size, party):
        self._party = party
        self._readers, self._writers = np.zeros((2, size), np.int32)
        # A cell holds `_several`, or a party's mark above that. Anything lower is forgotten.
        self._several = self._highest = 1

    def forget(self):
        """All that happened so far comes before all that follows."""
        self._several = self._highest = self._highest + 1

    def read(self, cells, parties):
        marks = self._marks(parties)
        if self._by_others(self._writers[cells], marks).any():
            raise RaceError(f"a read of what another {self._party} wrote")
        self._note(self._readers, cells, marks)

    def write(self, cells, parties, changes):
        """Several may write the same value, so a write matters only where it `changes` a cell."""
        marks = self._marks(parties)
        if self._by_others(self._readers[cells], marks).any():
            raise RaceError(f"a write over what another {self._party} read")
        if (self._by_others(self._writers[cells], marks) & changes).any():
            raise RaceError(f"a write over what another {self._party} wrote")
        self._note(self._writers, cells, marks)

    def _marks(self, parties):
        marks = (self._several + 1 + parties).astype(np.int32)[:, None]
        self._highest = max(self._highest, int(marks.max()))
        return marks

    def _by_others(self, noted, marks):
        return (noted >= self._several) & (noted != marks)

    def _note(self, record, cells, marks):
        earlier = self._by_others(record[cells], marks)
        record[cells] = marks
        # Of the parties that access a cell in one instruction, all but one find another's mark.
        record[cells[earlier | (record[cells] != marks)]] = self._several
