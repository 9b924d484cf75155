"""The layers that checkpointing would take, found as operators that repeat, for a run that names no modules."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.trace import Flags, Numbers
from ddp_buckets_plugin.whatif.memory.step import OptimizerStep, Pass

#: The most calls that a layer is taken to have.
LONGEST_LAYER = 400
#: The calls of each layer, over all passes.
Layers = Sequence[range]
#: Positions among a pass's computing calls, the end excluded.
_Span = tuple[int, int]


class FoundLayers(Struct, frozen=True):
    layers: Layers
    #: How many one pass has. Where they are not named, only those of the most repeated kind count.
    count: int
    #: A regular expression for the names of their modules.
    pattern: str | None = None


def computing_calls(step: OptimizerStep, one: Pass) -> Numbers:
    """Return the calls of a forward pass that work on floating-point tensors, without what DDP and FSDP copy."""
    operators = step.operators
    assert operators
    kinds = operators.signatures
    computes = np.array([any(each.is_float for each in kind.inputs) for kind in kinds], bool)
    moves = np.array([kind.name.endswith("_") or kind.family == "split" or "copy" in kind.name for kind in kinds], bool)
    calls = np.array(step.calls_between(one.start_us, one.backward_us), np.int64)
    signatures, has_backward = operators.calls.signature[calls], ~np.isnan(operators.backward_start_us[calls])
    return np.asarray(calls[has_backward | (computes & ~moves)[signatures]])


def repeated_layers(step: OptimizerStep) -> FoundLayers:
    operators, layers, main_count = step.operators, [], 0
    assert operators
    names: dict[str, int] = {}
    codes = np.array([names.setdefault(one.name, len(names)) for one in operators.signatures], np.int64)
    # A layer ends as its branch joins the residual stream, or with an activation in place after that.
    may_end = np.array([one.family == "add" or one.name.endswith("_") for one in operators.signatures], bool)
    has_backward = ~np.isnan(operators.backward_start_us)
    for one in step.passes:
        calls = computing_calls(step, one)
        own_codes, own_ends = codes[operators.calls.signature[calls]], may_end[operators.calls.signature[calls]]
        main = _repeats(own_codes, own_ends, 2)
        main_count = sum(bool(has_backward[calls[first:end]].any()) for first, end in main)
        spans = sorted([*main, *_others(own_codes, own_ends, main, int(has_backward[calls].argmax()))]) if main else []
        layers += [range(calls[first], calls[end - 1] + 1) for first, end in spans]
    return FoundLayers([layer for layer in layers if has_backward[layer.start : layer.stop].any()], main_count)


def _repeats(codes: Numbers, may_end: Flags, shortest: int) -> list[_Span]:
    """A layer is the sequence of operators that repeats most, or one that begins like it."""
    covered, period, first, slack = 0, 0, 0, 0
    for length in range(shortest, min(len(codes) // 2, LONGEST_LAYER) + 1):
        breaks = np.flatnonzero(np.concatenate(([True], codes[length:] != codes[:-length], [True])))
        runs = np.diff(breaks) - 1 + length
        if (total := int((runs // length * length)[runs >= 2 * length].sum())) > covered:
            covered, period, first, slack = total, length, int(breaks[runs.argmax()]), int(runs.max()) % length
    if not covered:
        return []
    text = "".join(map(chr, codes.tolist()))

    def merit(start: int) -> tuple[int, bool, bool]:
        ends = bool(may_end[start + period - 1])
        return text.count(text[start : start + period]), ends, ends and not may_end[start]

    start = max(range(first, first + slack + 1), key=merit)
    opening, starts = text[start : start + period // 2 + 1], [text.find(text[start : start + period // 2 + 1])]
    while (found := text.find(opening, starts[-1] + period - period // 4)) >= 0:
        starts.append(found)
    ends = [*starts[1:], len(codes) + 2 * period]
    return [
        (begin, end if end - begin < 1.5 * period else min(begin + period, len(codes)))
        for begin, end in zip(starts, ends, strict=True)
    ]


def _others(codes: Numbers, may_end: Flags, main: list[_Span], start: int) -> Iterator[_Span]:
    """Yield the layers around those of the main kind: another tower's, and those that only resemble them.

    ``start`` is the first call that has a backward pass.
    """
    period, found = min(end - first for first, end in main), list(main)
    shortest = max(period // 2, 2)
    # A convolutional stem resembles the layers too. It ends where the model's first operator comes again.
    again = start + np.flatnonzero(codes[start : start + shortest] == codes[start])
    stem = [(0, int(again[:2].max()))]
    for first, end in _gaps([*stem, *main], len(codes)):
        found += [(first + a, first + b) for a, b in _repeats(codes[first:end], may_end[first:end], shortest)]
    yield from found[len(main) :]
    known = set(chain.from_iterable(pairwise(codes[first : end + 1].tolist()) for first, end in main))
    for first, end in _gaps([*stem, *found], len(codes)):
        # A first block may lack the residual connection, and every second one may shift its windows.
        follows = [pair in known for pair in pairwise(codes[first:end].tolist())]
        for is_known, own in groupby(range(len(follows)), follows.__getitem__):
            if is_known and len(run := list(own)) >= shortest:
                cuts = np.linspace(first + run[0], first + run[-1] + 2, round(len(run) / period) + 1).round()
                yield from pairwise(cuts.astype(int).tolist())


def _gaps(spans: list[_Span], length: int) -> list[_Span]:
    starts, ends = zip(*sorted(spans), strict=True)
    pairs = zip(accumulate(ends, max, initial=0), [*starts, length], strict=True)
    return [(first, end) for first, end in pairs if first < end]
