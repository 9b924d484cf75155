"""Tell which of some phrases a block of text may hold, in one pass that is faster than a search for any one of them.

A phrase of 11 bytes or more covers the first four bytes of some 8-byte word of the text. So only those are looked up,
and where they fit, so are the eight bytes that start or end with them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SHORTEST_PHRASE = 11
_TABLE_BITS = 16
#: The second has no low half, so a product with it forgets the last four bytes of a word.
_MIX_WORD, _MIX_QUAD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x9E3779B1 << 32)
#: In this byte order the first four bytes are the low half.
_WORD = np.dtype("<u8")


class Sieve:
    def __init__(self, phrases: Sequence[bytes]) -> None:
        assert min(map(len, phrases)) >= SHORTEST_PHRASE
        self._phrases = phrases
        self._has_quad, self._has_word = np.zeros((2, 1 << _TABLE_BITS), np.bool_)
        self._owners: dict[int, set[bytes]] = {}
        for phrase in phrases:
            words = np.array([int.from_bytes(phrase[at : at + 8], "little") for at in range(8)], np.uint64)
            self._has_quad[_slots(words, _MIX_QUAD)] = self._has_word[_slots(words[:4], _MIX_WORD)] = True
            for word in words[:4].tolist():
                self._owners.setdefault(word, set()).add(phrase)

    def sift(self, text: bytes, start: int, end: int) -> set[bytes]:
        """Return the phrases that may begin from ``start`` to ``end``. None that does is left out."""
        if start < 4 or end + 24 > len(text):
            return {phrase for phrase in self._phrases if text.find(phrase, start, end + len(phrase)) >= 0}
        words, before = (np.frombuffer(text, _WORD, (end - start + 15) // 8, at) for at in (start, start - 4))
        hits = np.flatnonzero(self._has_quad.take(_slots(words, _MIX_QUAD), mode="wrap"))
        around = np.concatenate((words[hits], before[hits]))
        likely = set(around[self._has_word.take(_slots(around, _MIX_WORD))].tolist())
        return {phrase for word in likely for phrase in self._owners.get(word, ())}


def _slots(words: NDArray[np.uint64], mix: np.uint64) -> NDArray[np.int64]:
    mixed = words * mix
    mixed >>= np.uint64(64 - _TABLE_BITS)
    return mixed.view(np.int64)
