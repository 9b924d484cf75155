"""Whether two runs train one model. Freezing it, adapting it or sharding it does not make it another."""

import math
from collections import Counter

from ddp_buckets_plugin.model.limits import MOST
from ddp_buckets_plugin.schema.report import RunReport

#: What a sharded strategy's padding may add.
_PADDING = 0.01
#: A pipeline's first stage, or a rank with whole embeddings, holds up to this multiple of an equal share.
_UNEQUAL_SHARE = 2


def are_different_models(base: RunReport, run: RunReport) -> bool:
    """False also where the runs do not show it."""
    if _split(base) != _split(run):
        least, most = sorted(trained_elements(report) * math.prod(_split(report)) for report in (base, run))
        return 0 < _UNEQUAL_SHARE * least < most
    before, after = _trained_shapes(base), _trained_shapes(run)
    # Equal adapters can sit on different frozen models.
    has_frozen = all(dict(report.model.weights).keys() - before.keys() for report in (base, run))
    if before and before == after and not has_frozen:
        return False
    if base.model.weights and run.model.weights:
        return not _have_same_layers(base, run)
    if before and after and base.uses_ddp and run.uses_ddp:
        return True
    return bool(trained_elements(base) and trained_elements(run)) and not trains_as_much(base, run)


def trains_as_much(base: RunReport, run: RunReport) -> bool:
    return math.isclose(trained_elements(base), trained_elements(run), rel_tol=_PADDING)


def trained_elements(report: RunReport) -> int:
    """0 where it is not known."""
    return report.model.trained_elements or 0


def _split(report: RunReport) -> tuple[int, int]:
    return report.parallelism.tensor or 1, report.parallelism.pipeline or 1


def _trained_shapes(report: RunReport) -> Counter[tuple[int, ...]]:
    return Counter(parameter.shape for bucket in report.buckets.observed for parameter in bucket.parameters)


def _have_same_layers(base: RunReport, run: RunReport) -> bool:
    """Whether they call the same layers as often, apart from small additions such as adapters."""
    before, after = dict(base.model.weights), dict(run.model.weights)
    shared = before.keys() & after.keys()
    if any(before[shape] != after[shape] for shape in shared):
        return before.keys() == after.keys() and (_adds_frozen_calls(base, run) or _adds_frozen_calls(run, base))
    # If both have layers that the other lacks, those are taken for adapters only if the shared layers are frozen.
    if shared not in (before.keys(), after.keys()) and shared & (_trained_shapes(base) | _trained_shapes(run)).keys():
        return False
    totals = (sum(math.prod(shape) * calls for shape, calls in own.items()) for own in (before, after))
    return sum(math.prod(shape) * before[shape] for shape in shared) >= MOST * max(totals)


def _adds_frozen_calls(report: RunReport, other: RunReport) -> bool:
    """Whether it trains a part of what the other does, and calls the layers more often, as for a frozen teacher."""
    calls = dict(other.model.weights)
    is_part = Counter() < _trained_shapes(report) < _trained_shapes(other)
    return is_part and all(own >= calls[shape] for shape, own in report.model.weights)
