"""Step tables written by hand."""

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.job.step_table import RankSteps, StepTable
from ddp_buckets_plugin.model.causes import Key, Place


def rank_steps(times_ms, elements=1, **fields):
    """``times_ms`` gives each key's time in each step."""
    keys, time_us = list(times_ms), 1e3 * np.array(list(times_ms.values()), float).T
    ones = np.ones(len(time_us))
    return RankSteps(
        numbers=list(range(len(time_us))),
        keys=keys,
        time_us=time_us,
        wait_us=time_us[:, [key.cause == "waiting" for key in keys]].sum(axis=1),
        passes=ones,
        elements=elements * ones,
        layers=ones,
        **fields,
    )


def table_of(*ranks):
    return StepTable(dict(enumerate(ranks)), ranks[0].numbers)


def synchronised(*own_ms, **fields):
    """A table of ranks that spend ``own_ms`` by themselves, and then wait for the slowest. ``fields`` are by rank."""
    totals = np.array([np.sum(list(own.values()), axis=0) for own in own_ms])
    together = (
        {Key("waiting", "backward"): totals.max(axis=0) - total, Key("transfer", "backward"): np.ones(len(total))}
        for total in totals
    )
    return table_of(
        *(
            rank_steps(own | shared, **{name: values[rank] for name, values in fields.items()})
            for rank, (own, shared) in enumerate(zip(own_ms, together, strict=True))
        )
    )


def with_transfer(evidence, role, time_us):
    """Add to every step a transfer for that purpose, which nothing hides."""
    key, timing = Key("transfer", "forward", Place(role)), evidence.timing
    ranks = {
        rank: replace(own, keys=[*own.keys, key], time_us=np.c_[own.time_us, np.full(len(own.numbers), time_us)])
        for rank, own in timing.ranks.items()
    }
    return replace(evidence, timing=replace(timing, ranks=ranks, table=StepTable(ranks, timing.table.steps)))
