"""Signs from the recorder that a change in step time comes from the machine or the profiler, not from the job."""

import math

from ddp_buckets_plugin.model.limits import LARGE_SHARE, OUTWEIGHING_FACTOR
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.review.throughput import Throughput
from ddp_buckets_plugin.schema.report import RunReport


def caveat_on_time(base: RunReport, run: RunReport, throughput: Throughput, same_work: bool) -> str | None:
    """Return a clause for the verdict. Whether there is one does not depend on which run is the base."""
    compares_profiled_steps = same_work and not throughput.is_unprofiled
    return _busier_machine(base, run) or (_unprofiled_disagree(base, run) if compares_profiled_steps else None)


def _busier_machine(base: RunReport, run: RunReport) -> str | None:
    quick, slow = sorted((base.summary, run.summary), key=lambda one: one.mean_step_us or 0)
    if not (quick.mean_step_us and slow.mean_step_us) or quick.cpu_wait_pct is None or slow.cpu_wait_pct is None:
        return None
    waited_us = (slow.cpu_wait_pct * slow.mean_step_us - quick.cpu_wait_pct * quick.mean_step_us) / 100
    is_busier = slow.cpu_wait_pct - quick.cpu_wait_pct >= 100 * LARGE_SHARE
    # A rank also stands still while another waits for a core, so its own waiting need only be a part of the change.
    if not is_busier or slow.mean_step_us - quick.mean_step_us > OUTWEIGHING_FACTOR * waited_us:
        return None
    return (
        f"the {'base' if slow is base.summary else 'run'}'s machine was busier: a rank waited for a CPU core for "
        f"{slow.cpu_wait_pct:.0f}% of the time, against {quick.cpu_wait_pct:.0f}%"
    )


def _unprofiled_disagree(base: RunReport, run: RunReport) -> str | None:
    before, after = base.summary, run.summary
    if not (before.step_us and after.step_us and before.unprofiled_step_us and after.unprofiled_step_us):
        return None
    seen = math.log(after.step_us / before.step_us)
    unprofiled = math.log(after.unprofiled_step_us / before.unprofiled_step_us)
    # The recorder keeps no spread of the unprofiled steps, so a small difference is taken for noise.
    # Beyond that they agree if they go the same way, and neither outweighs the other.
    smaller, larger = sorted((abs(seen), abs(unprofiled)))
    if abs(seen - unprofiled) <= LARGE_SHARE or (seen * unprofiled > 0 and larger <= OUTWEIGHING_FACTOR * smaller):
        return None
    return (
        f"without the profiler a step went from {format_time(before.unprofiled_step_us)} to "
        f"{format_time(after.unprofiled_step_us)}"
    )
