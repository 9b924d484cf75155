"""The ways to train on the same samples in each step that fit the GPUs, the fastest first."""

import math
from collections.abc import Iterator
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import SMALL_SHARE
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.memory.playback import Reservation
from ddp_buckets_plugin.whatif.scale import Projection, Scaler

#: A larger batch is tried at these multiples of the run's.
_LARGER = (8, 4, 2)


class Candidate(Struct, frozen=True):
    settings: WhatIf
    reservation: Reservation
    outcome: Projection
    #: For ranking only.
    pace: float


def find_options(scaler: Scaler, what_if: WhatIf) -> list[Candidate]:
    """Vary the strategy, checkpointing and the passes of a step, and keep the other settings of ``what_if``."""
    current, asked = scaler.fitter.current, scaler.settings(what_if)
    has_ranks = asked.strategy is not None and scaler.fitter.ranks_of(asked) > 1
    strategies = scaler.strategies if has_ranks else (asked.strategy,)
    switches = (None,) if current.checkpointing is None else (False, True)
    found = [_tried(scaler, asked, may_retry=True)]
    for strategy, checkpointing in product(strategies, switches):
        named = None if strategy == current.strategy else strategy
        found.append(best_split(scaler, scaler.settings(replace(what_if, strategy=named, checkpointing=checkpointing))))
    fitting = sorted({one.settings: one for one in found if one}.values(), key=lambda one: -one.pace)
    if fitting and fitting[0].settings.accumulation == 1 and fitting[0].pace:
        fitting[:0] = _larger_batch(scaler, fitting[0])
    return fitting


def best_split(scaler: Scaler, settings: WhatIf) -> Candidate | None:
    """Return the fewest passes that fit, with the fewest further changes."""
    if scaler.why_no_promise(settings):
        return None
    samples = (settings.batch_size or 1) * (settings.accumulation or 1)
    small = [count for count in range(1, math.isqrt(samples) + 1) if samples % count == 0]
    counts = sorted({*small, *(samples // count for count in small)}) if settings.accumulation else [1]
    for passes in counts:
        split = replace(settings, batch_size=samples // passes, accumulation=settings.accumulation and passes)
        if fitting := next(filter(None, (_tried(scaler, each) for each in _with_savings(split))), None):
            return fitting
    return None


def _with_savings(settings: WhatIf) -> Iterator[WhatIf]:
    """Add, one after the other, the settings that save memory and cost no time."""
    yield settings
    if settings.strategy in ("ddp", "zero_redundancy") and settings.bucket_views is not None:
        keeps = (settings.accumulation or 1) > 1 or settings.keep_gradients
        yield (settings := replace(settings, bucket_views=True, keep_gradients=keeps))
    yield replace(settings, expandable_segments=True)


def _tried(scaler: Scaler, settings: WhatIf, may_retry: bool = False) -> Candidate | None:
    """A job that keeps giving its cache back is slower than the replay of its kernels says."""
    reservation = None if scaler.why_no_promise(settings) else scaler.fitter.reservation(settings, may_retry)
    return (
        Candidate(settings, reservation, scaler.outcome(settings), scaler.rough_pace(settings)) if reservation else None
    )


def _larger_batch(scaler: Scaler, best: Candidate) -> list[Candidate]:
    """More samples in a step share its update and its communication, but change the training."""
    tries = (_tried(scaler, replace(best.settings, batch_size=(best.settings.batch_size or 1) * n)) for n in _LARGER)
    larger = next(filter(None, tries), None)
    return [larger] if larger and larger.pace > (1 + SMALL_SHARE) * best.pace else []
