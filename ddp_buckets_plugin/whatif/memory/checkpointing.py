"""A step's blocks with and without activation checkpointing, on the layers that the model repeats."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.model.columns import take
from ddp_buckets_plugin.model.operators import Operators
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Numbers, Times
from ddp_buckets_plugin.rank.memory.blocks import Category
from ddp_buckets_plugin.whatif.memory.layers import LONGEST_LAYER, Layers
from ddp_buckets_plugin.whatif.memory.step import TICK_US, OptimizerStep, Pass, StepBlocks, by_birth, joined

#: A layer's recomputation is put into this time before its backward pass.
_RECOMPUTING_US = 0.1


def recomputes(step: OptimizerStep) -> bool:
    calls = step.calls_between(step.start_us, step.end_us)
    return step.operators is not None and bool((step.operators.recomputation[calls.start : calls.stop] >= 0).any())


def recomputed_calls(operators: Operators, layer: range) -> range:
    """A checkpoint stops once the last tensor that its backward pass needs is there: the input of a final product."""
    families = [operators.signatures[each].family for each in operators.calls.signature[layer.start : layer.stop]]
    while families and families[-1] in ("add", "cast"):
        families.pop()
    return layer[: len(families) - (families[-1:] == ["product"])]


def with_checkpointing(step: OptimizerStep, layers: Layers, trained: Iterable[Tensor]) -> OptimizerStep:
    """Each layer keeps only its input, and makes its other blocks again just before its backward pass."""
    operators, blocks = step.operators, by_birth(step.blocks)
    assert operators
    before, born_us, added, inputs = blocks.copy(), blocks["born"].copy(), [], []
    is_cached = _are_cached_casts(blocks, operators, {tensor.shape for tensor in trained})
    for layer in layers:
        start_us, end_us = operators.calls.start_us[layer[0]], operators.calls.end_us[layer[-1]]
        backward_us = np.nanmin(operators.backward_start_us[layer.start : layer.stop])
        done_us = np.nanmax(operators.backward_end_us[layer.start : layer.stop])
        own = slice(*born_us.searchsorted([start_us, end_us]))
        made = before[own]
        is_saved = (
            (backward_us <= made["freed"]) & (made["freed"] <= done_us) & (made["category"] != Category.PARAMETERS)
        )
        again = made[is_saved | (made["freed"] <= end_us)]
        for field in ("born", "freed"):
            squeezed_us = backward_us - _RECOMPUTING_US * (end_us - again[field]) / (end_us - start_us)
            again[field] = np.where(again[field] <= end_us, squeezed_us, again[field])
        added.append(again[again["category"] != Category.PARAMETERS])
        # In the forward pass a block now goes once the next call has used it.
        used_us = operators.calls.end_us[np.minimum(np.maximum(made["call"], layer[0]) + 2, layer[-1])]
        forward = next(one for one in step.passes if end_us <= one.end_us)
        used_us = np.where(is_cached[own], forward.backward_us - TICK_US, np.maximum(used_us, made["born"] + TICK_US))
        blocks["freed"][own] = np.where(is_saved, used_us, made["freed"])
        given = _input_of(before, born_us, operators, layer)
        inputs.append((_last_result(before, born_us, operators, layer, forward) if given is None else given, done_us))
        if _saves_input(operators, layer.stop):
            after = range(layer.stop, layer.stop + 1)
            inputs.append((_input_of(before, born_us, operators, after), operators.backward_end_us[layer.stop]))
    for block, done_us in inputs:
        if block is not None:
            blocks["freed"][block], blocks["category"][block] = (
                max(blocks["freed"][block], done_us),
                Category.ACTIVATIONS,
            )
    return replace(step, blocks=joined(blocks, *added))


def _saves_input(operators: Operators, call: int) -> bool:
    """Then the result of the layer before that call stays, even if no checkpoint takes it."""
    if call >= len(operators.maker) or np.isnan(operators.backward_end_us[call]):
        return False
    return operators.signatures[operators.calls.signature[call]].family in ("product", "batch_norm", "max_pool")


def _are_cached_casts(blocks: StepBlocks, operators: Operators, trained: set[tuple[int, ...]]) -> Flags:
    """Autocast keeps its copy of each trained weight until the forward pass ends."""
    has_weight = np.array([any(each.shape in trained for each in one.inputs) for one in operators.signatures] + [False])
    return np.asarray(has_weight[blocks["cast"]] & (blocks["batch_power"] == 0))


def _input_of(blocks: StepBlocks, born_us: Times, operators: Operators, layer: range) -> int | None:
    """Return the youngest block that could hold the first call's data. ``blocks`` are in the order of birth."""
    given = operators.signatures[operators.calls.signature[layer[0]]].inputs
    elements = max((tensor.elements for tensor in given[:1] if tensor.is_float), default=0)
    older = _results_before(blocks, born_us, operators, layer)
    return _last_of(older[np.isin(blocks["size"][older], (2 * elements, 4 * elements))])


def _last_result(blocks: StepBlocks, born_us: Times, operators: Operators, layer: range, forward: Pass) -> int | None:
    """A layer's first call may take a list or a weight. Its input is then the youngest block that is not saved."""
    older = _results_before(blocks, born_us, operators, layer)
    return _last_of(older[blocks["freed"][older] < forward.backward_us])


def _results_before(blocks: StepBlocks, born_us: Times, operators: Operators, layer: range) -> Numbers:
    """Return the recent blocks of samples that are alive as a layer begins.

    What an activation in place makes is no result, but a copy of its input for the backward pass.
    """
    start_us = operators.calls.start_us[layer[0]]
    end = int(born_us.searchsorted(start_us))
    rows = np.arange(max(end - LONGEST_LAYER, 0), end)
    rows = rows[(blocks["freed"][rows] > start_us) & (blocks["batch_power"][rows] > 0)]
    makers = take(operators.calls.signature, blocks["call"][rows], NO_INDEX).tolist()
    is_copy = [maker != NO_INDEX and operators.signatures[maker].name.endswith("_") for maker in makers]
    return np.asarray(rows[~np.array(is_copy, bool)])


def _last_of(rows: Numbers) -> int | None:
    return int(rows[-1]) if len(rows) else None


def without_checkpointing(step: OptimizerStep) -> tuple[OptimizerStep, Layers] | None:
    """What a recomputation saves is then saved by the forward pass. Return None if the two cannot be matched."""
    operators = step.operators
    assert operators
    layers, twins = [], dict[int, int]()
    for one in step.passes:
        if (matched := _match_recomputations(step, one)) is None:
            return None
        layers += [range(forward[0], forward[-1] + 1) for _, forward in reversed(matched)]
        twins |= {call: twin for again, forward in matched for call, twin in zip(again, forward, strict=True)}
    step = replace(step, blocks=by_birth(step.blocks))
    blocks, made, born_us = step.blocks, step.blocks_by_call(), step.blocks["born"].copy()
    # A recomputation's temporaries are gone by the time that the backward pass goes on.
    starts_us = np.append(operators.calls.start_us[1:], np.inf)
    ends_us = {operators.recomputation[call]: starts_us[call] for call in sorted(twins)}
    is_kept = np.ones(len(blocks), bool)
    for call, twin in twins.items():
        firsts = list(made.get(twin, []))
        for block in made.get(call, []):
            first = next((one for one in firsts if blocks["size"][one] == blocks["size"][block]), None)
            firsts = [one for one in firsts if one != first]
            is_kept[block] = is_saved = blocks["freed"][block] > ends_us[operators.recomputation[call]]
            if is_saved:
                blocks["born"][block], blocks["call"][block] = operators.calls.end_us[twin] - TICK_US, twin
                blocks["category"][block] = Category.ACTIVATIONS
            if is_saved and first is not None:
                blocks["born"][block], is_kept[first] = blocks["born"][first], False
                blocks["freed"][block] = max(blocks["freed"][block], blocks["freed"][first])
    for layer in layers:
        # A layer that begins by casting its input saves the cast.
        casts = operators.signatures[operators.calls.signature[layer[0]]].family == "cast" and layer[0] in made
        if casts and (given := _input_of(blocks, born_us, operators, layer)) is not None:
            blocks["freed"][given] = operators.calls.end_us[layer[-1]]
    return replace(step, blocks=blocks[is_kept], operators=_with_twins(operators, twins)), layers


def _match_recomputations(step: OptimizerStep, one: Pass) -> list[tuple[list[int], list[int]]] | None:
    """Return the calls of each recomputation, with those of the forward pass that they repeat. The last is first."""
    operators = step.operators
    assert operators
    has_inputs = [bool(signature.inputs) for signature in operators.signatures]
    signatures, numbers = operators.calls.signature, operators.recomputation
    forward = [call for call in step.calls_between(one.start_us, one.backward_us) if has_inputs[signatures[call]]]
    backward = [call for call in step.calls_between(one.backward_us, one.end_us) if numbers[call] != NO_INDEX]
    text, end, matched = "".join(map(chr, signatures[forward].tolist())), len(forward), []
    for _, calls in groupby(backward, key=numbers.item):
        again = [call for call in calls if has_inputs[signatures[call]]]
        end = text.rfind("".join(map(chr, signatures[again].tolist())), 0, end)
        if end < 0 or not again:
            return None
        matched.append((again, forward[end : end + len(again)]))
    return matched


def _with_twins(operators: Operators, twins: dict[int, int]) -> Operators:
    """Under a reentrant checkpoint it is the recomputed calls that make the nodes."""
    again, forward = np.array(list(twins), np.int64), np.array(list(twins.values()), np.int64)
    renamed = np.append(np.arange(len(operators.maker)), NO_INDEX)
    renamed[again] = forward
    starts_us, ends_us = operators.backward_start_us.copy(), operators.backward_end_us.copy()
    starts_us[forward], ends_us[forward] = (
        np.fmin(starts_us[forward], starts_us[again]),
        np.fmax(ends_us[forward], ends_us[again]),
    )
    maker = renamed[operators.maker].astype(np.int32)
    return replace(operators, maker=maker, backward_start_us=starts_us, backward_end_us=ends_us)
