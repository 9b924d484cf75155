"""How ZeroRedundancyOptimizer and FSDP2 would share out the parameters of a job that uses neither yet."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.record import RecordedParameter
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Flags, Numbers
from ddp_buckets_plugin.strategies.sharded.zero import partition
from ddp_buckets_plugin.whatif.named_layers import NamedLayers

#: The most parameters that a repeated block is taken to have.
_LONGEST_BLOCK = 1024


class Owner(Struct, frozen=True):
    """One rank's part of the optimizer's work."""

    share: float
    #: The sizes of the two largest tensors that it updates, over that of the model's largest parameter. The second
    #: is None where they do not follow each other.
    largest_share: float
    next_share: float | None = None


def zero_owners(tensors: Sequence[Tensor], ranks: int) -> tuple[Owner, Owner]:
    """Return the parts of the fullest rank and of the first under ZeroRedundancyOptimizer."""
    sizes = [[tensor.elements for tensor in owned] for owned in partition(tensors, ranks)]
    total, largest = max(sum(map(sum, sizes)), 1), max(sizes[0][0], 1)
    fullest, first = (
        Owner(sum(own) / total, own[0] / largest, sum(own[1:2]) / largest)
        for own in (max(reversed(sizes), key=sum), sizes[0])
    )
    return fullest, first


class Units(Struct, frozen=True, kw_only=True):
    """The calls of ``fully_shard``. What belongs to none of them goes to the last, on the whole model."""

    #: Places in the ready order, the end excluded; in the order of the backward pass.
    first: Numbers
    end: Numbers
    #: A regular expression for their names; or else the number of values in each, if they are repeats of one block.
    #: With neither they are single layers.
    pattern: str | None
    block_elements: int | None
    #: These have an entry for each parameter.
    unit: Numbers
    rows: Numbers
    row_bytes: Amounts
    #: For each unit and then the rest, the parameters that are not trained.
    frozen_bytes: Amounts
    #: Whether the first is the model's head, which stays gathered between the passes.
    has_head: bool = False

    @property
    def total_bytes(self) -> float:
        return float((self.rows * self.row_bytes).sum())

    def padded_bytes(self, ranks: int) -> Amounts:
        """Each parameter's rows are padded to a multiple of the ranks."""
        return np.asarray(-(-self.rows // ranks) * ranks * self.row_bytes)

    def gathered_bytes(self, ranks: int) -> tuple[Amounts, float]:
        """Return the trained bytes of each unit and of the rest."""
        return self._by_unit(self.padded_bytes(ranks))

    def uneven_bytes(self, ranks: int) -> tuple[Amounts, float]:
        """Likewise, for only the parameters that need padding."""
        return self._by_unit(self.padded_bytes(ranks) * (self.rows % ranks > 0))

    def _by_unit(self, size_bytes: Amounts) -> tuple[Amounts, float]:
        sizes = np.bincount(self.unit + 1, size_bytes, len(self.first) + 1).astype(np.float64)
        return sizes[1:], float(sizes[0])

    def share(self, ranks: int) -> float:
        sizes, root_bytes = self.gathered_bytes(ranks)
        return float((sizes.sum() + root_bytes) / ranks / max(self.total_bytes, 1))


def find_units(
    parameters: Sequence[Slot],
    frozen: Sequence[RecordedParameter] = (),
    named: NamedLayers | None = None,
    wraps_ends: bool = False,
) -> Units:
    """Wrap what people do: the named layers, or else the repeated blocks of parameters, or else each single layer.

    ``wraps_ends`` gives the head and the embedding a unit each unless they are tied, as Accelerate does.
    """
    used = sorted((slot for slot in parameters if slot.ready is not None), key=lambda slot: slot.ready or 0)
    tensors = [slot.tensor for slot in (*used, *(slot for slot in parameters if slot.ready is None))]
    is_weight = np.array([len(slot.tensor.shape) > 1 for slot in used], np.bool_)
    names = [named.layer_of(slot.name) for slot in used] if named else []
    # A layer's backward pass ends with its last gradient.
    numbers = {name: at for at, name in enumerate(reversed(dict.fromkeys(filter(None, reversed(names)))))}
    blocks = [] if numbers else _repeats(tensors[: len(used)], is_weight)
    unit = np.full(len(tensors), NO_INDEX, np.int64)
    if numbers:
        unit[: len(used)] = [numbers.get(name or "", NO_INDEX) for name in names]
    elif edges := blocks or _layers(is_weight):
        unit[edges[0] : edges[-1]] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    has_ends = bool(wraps_ends and (numbers or blocks)) and _has_both_ends(unit[: len(used)], is_weight)
    if has_ends:
        unit[: len(used)] = _with_ends(unit[: len(used)])
    first, end = _spans(unit[: len(used)], [slot.ready or 0 for slot in used])
    count = len(first)
    rows = np.array([max(tensor.shape[0], 1) if tensor.shape else 1 for tensor in tensors], np.int64)
    if named and numbers:
        frozen_bytes = _frozen_by_name(frozen, named, {name: at + has_ends for name, at in numbers.items()}, count)
    else:
        frozen_bytes = _frozen_by_shape([one.tensor for one in frozen], count)
    return Units(
        has_head=has_ends,
        frozen_bytes=frozen_bytes,
        first=first,
        end=end,
        pattern=named.pattern if named and numbers else None,
        block_elements=sum(tensor.elements for tensor in tensors[blocks[0] : blocks[1]]) if blocks else None,
        unit=unit,
        rows=rows,
        row_bytes=np.array([tensor.size_bytes or 0 for tensor in tensors], np.float64) / rows,
    )


def _has_both_ends(unit: Numbers, is_weight: Flags) -> bool:
    """Whether the head has a weight of its own, and so has the embedding."""
    inner = np.flatnonzero(unit != NO_INDEX)
    return bool(is_weight[: inner[0]].any() and is_weight[inner[-1] + 1 :].any())


def _with_ends(unit: Numbers) -> Numbers:
    """Make a unit of what comes before the first in the backward pass, and one of what follows the last."""
    inner = np.flatnonzero(unit != NO_INDEX)
    wider = np.where(unit == NO_INDEX, NO_INDEX, unit + 1)
    wider[: inner[0]], wider[inner[-1] + 1 :] = 0, wider.max() + 1
    return wider


def _spans(unit: Numbers, places: Sequence[int]) -> tuple[Numbers, Numbers]:
    """Return each unit's first place in the ready order, and the place after its last."""
    # The last entry takes the root's, whose number is -1.
    size = int(unit.max(initial=NO_INDEX)) + 2
    first, last = np.full(size, max(places, default=0)), np.zeros(size, np.int64)
    np.minimum.at(first, unit, places)
    np.maximum.at(last, unit, places)
    return first[:-1], last[:-1] + 1


def _frozen_by_name(
    frozen: Sequence[RecordedParameter], named: NamedLayers, units: Mapping[str, int], count: int
) -> Amounts:
    """A layer that trains nothing is left out: it is gathered only briefly, and reduces nothing."""
    sizes = np.zeros(count + 1)
    for parameter in frozen:
        layer = named.layer_of(parameter.name)
        if layer is None or layer in units:
            sizes[units[layer] if layer else count] += parameter.tensor.size_bytes or 0
    return sizes


def _frozen_by_shape(frozen: Sequence[Tensor], count: int) -> Amounts:
    """A shape that recurs belongs to the blocks. Twice is not enough, as the embedding and the head are alike."""
    counts = Counter(frozen)
    recurring_bytes = sum(one.size_bytes or 0 for one in frozen if counts[one] > 2) * bool(count)
    rest_bytes = sum(one.size_bytes or 0 for one in frozen) - recurring_bytes
    return np.append(np.full(count, recurring_bytes / max(count, 1)), rest_bytes)


def _repeats(tensors: Sequence[Tensor], is_weight: Flags) -> list[int]:
    """Return the edges of the run of equal blocks that holds the most weights, if that is over half of them."""
    numbers: dict[Tensor, int] = {}
    kinds = np.array([numbers.setdefault(tensor, len(numbers)) for tensor in tensors])
    weights = np.append(0, np.cumsum(is_weight))
    best: list[int] = []
    most = weights[-1] / 2
    for period in range(1, min(len(kinds) // 2, _LONGEST_BLOCK) + 1):
        breaks = np.flatnonzero(np.concatenate(([True], kinds[period:] != kinds[:-period], [True])))
        longest = int(np.diff(breaks).argmax())
        first, length = int(breaks[longest]), int(breaks[longest + 1] - breaks[longest]) - 1 + period
        end = first + length // period * period
        if length >= 2 * period and weights[end] - weights[first] > most:
            # A "block" with one weight is a layer, and would not tell its module from the others of that size.
            is_block = weights[first + period] - weights[first] > 1
            best, most = list(range(first, end + 1, period)) if is_block else [], weights[end] - weights[first]
    return best


def _layers(is_weight: Flags) -> list[int]:
    """A layer ends with its weight. The first in the backward pass is the model's last, which is best left whole."""
    return [*(np.flatnonzero(is_weight)[:-1] + 1).tolist(), len(is_weight)] if is_weight.sum() > 1 else []
