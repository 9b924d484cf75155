"""Finding the job's objects without its help, through the garbage collector."""

import gc
from collections.abc import Iterable
from itertools import chain, compress
from typing import Any


def subclasses(base: type) -> list[type]:
    """Return ``base`` and all that derive from it."""
    kinds, seen = [base], {id(base)}
    for kind in kinds:
        derived: list[type] = type.__subclasses__(kind)
        new = [one for one in derived if id(one) not in seen]
        seen.update(map(id, new))
        kinds += new
    return kinds


def instances_of(kinds: Iterable[type]) -> list[Any]:
    """Go by each object's exact type, since ``isinstance`` would wake lazy proxies."""
    if not (wanted := set(map(id, kinds))):
        return []
    # Listed, sifted and let go within one call into C, during which no other thread runs. One that is building a tuple
    # would fail if the list still referred to that.
    objects: list[Any] = []
    listing, clearing = map(objects.extend, map(gc.get_objects, [None])), map(list.clear, [objects])
    sifting = compress(objects, map(wanted.__contains__, map(id, map(type, objects))))
    return list(chain(filter(None, listing), sifting, filter(None, clearing)))
