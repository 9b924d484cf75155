"""Tell which of some phrases a block of text may hold, in one pass that is faster than a search for any one of them.

A phrase of 11 bytes or more covers the first four bytes of some 8-byte word of the text. So only those are looked up,
and where they fit, so are the eight bytes that start or end with them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SHORTEST_PHRASE = 11
_TABLE_BITS = 16
_MIX_32 = np.uint32(0x9E3779B1)


class Sieve:
    def __init__(self, phrases: Sequence[bytes]) -> None:
        assert min(map(len, phrases)) >= SHORTEST_PHRASE
        self._phrases = phrases
        self._has_quad = np.zeros(1 << _TABLE_BITS, np.bool_)
        owners: dict[int, set[bytes]] = {}
        for phrase in phrases:
            for offset in range(8):
                self._has_quad[_slots(np.frombuffer(phrase, np.uint32, 1, offset))] = True
            for offset in range(4):
                owners.setdefault(int(np.frombuffer(phrase, np.uint64, 1, offset)[0]), set()).add(phrase)
        self._owners, self._words = owners, np.array(sorted(owners), np.uint64)

    def sift(self, text: bytes, start: int, end: int) -> set[bytes]:
        """Return the phrases that may begin from ``start`` to ``end``. None that does is left out."""
        count = min(end - start + 15, len(text) - start - 8) // 8
        if start < 4 or count < 1 or end + 24 > len(text):
            return {phrase for phrase in self._phrases if text.find(phrase, start, end + len(phrase)) >= 0}
        quads = np.frombuffer(text, np.uint32, 2 * count, start)[::2]
        hits = np.flatnonzero(self._has_quad.take(_slots(quads)))
        words = np.concatenate([np.frombuffer(text, np.uint64, count, start - back).take(hits) for back in (0, 4)])
        known = self._words.take(self._words.searchsorted(words), mode="clip") == words
        return {phrase for word in set(words[known].tolist()) for phrase in self._owners[word]}


def _slots(quads: NDArray[np.uint32]) -> NDArray[np.uint32]:
    mixed = quads * _MIX_32
    mixed >>= np.uint32(32 - _TABLE_BITS)
    return mixed
