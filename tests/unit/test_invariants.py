"""The invariants on every run that we have, and proof that each of them notices a fault."""

import random

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.cli.demo import EXAMPLES
from ddp_buckets_plugin.job import matching
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.questions import facts
from ddp_buckets_plugin.questions.communication import operations
from ddp_buckets_plugin.rank.memory import blocks
from ddp_buckets_plugin.readers.traces import calls
from ddp_buckets_plugin.report import build
from ddp_buckets_plugin.review import metrics
from ddp_buckets_plugin.strategies.ddp import holdings
from tests.support import invariants
from tests.support.invariants import violations
from tests.support.nccl_traces import Job, Rank
from tests.support.planning import simulate
from tests.support.shared import DATA

#: These hold no trace that is read.
REFUSED = {DATA / "odd"}
FOLDERS = sorted({path.parent for root in (EXAMPLES, DATA) for path in root.rglob("*.json.gz")} - REFUSED)
#: These keep more in every step, or draw longer inputs in some.
MEMORY_GROWS = ("leak", "rewrapped", "link-probe")
#: The bundled runs that were recorded on a loopback limited to 1 Gbit/s.
LINKS = dict.fromkeys(("slow-link",), 125e6)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_real_runs(folder):
    run = load_run(str(folder), LoadOptions(jobs=1))

    assert violations(run, folder.name in MEMORY_GROWS, LINKS.get(folder.name, float("inf"))) == {}


def random_job(seed):
    chance = random.Random(seed)
    world_size = chance.choice([1, 2, 3, 8])
    odd_rank = Rank(
        delay_us=chance.choice([0, 20_000]), slowdown=chance.choice([1, 1.5]), clock_shift_us=chance.choice([0, 3e6])
    )
    return Job(
        world_size=world_size,
        steps=chance.choice([1, 2, 5]),
        shapes=tuple((chance.choice([8, 32, 512]), chance.choice([32, 2048])) for _ in range(chance.randint(1, 20))),
        dtype=chance.choice(["float32", "bfloat16"]),
        limits_bytes=chance.choice([(1 << 20, 25 << 20), (2 << 20,)]),
        link_bytes_per_s=chance.choice([1e8, 1e10]),
        ranks={chance.randrange(world_size): odd_rank},
        **{
            switch: chance.random() < 0.6
            for switch in ("bucket_views", "record_shapes", "profile_memory", "host_keeps_pace")
        },
    )


@pytest.mark.parametrize("seed", range(40))
def test_generated_runs(seed):
    job = random_job(seed)
    some_ranks = {0, 1} if seed % 4 == 0 else range(job.world_size)

    run = simulate(job, lambda traces: {rank: trace for rank, trace in traces.items() if rank in some_ranks})

    assert violations(run, link_bytes_per_s=job.link_bytes_per_s) == {}


def altered(module, name, change):
    """Break a function by changing what it returns."""
    real = getattr(module, name)
    return module, name, lambda *args, **kwargs: change(real(*args, **kwargs))


FAULTS = {
    "parts_add_up": altered(facts, "typical_step", lambda step: replace(step, causes=step.causes[1:])),
    "a_rate_is_size_over_time": altered(operations, "rate_of", lambda rate: rate and rate / 2),
    "parameters_cover_the_gradients_sent": altered(holdings, "total_if_known", lambda size: size and size - 4),
    "a_figure_is_the_same_everywhere": altered(
        metrics, "metric_change", lambda one: replace(one, run=one.run and 2 * one.run)
    ),
    "costs_gains_and_rate_are_of_the_same_steps": altered(
        facts, "measure_pace", lambda pace: replace(pace, mean_step_us=pace.step_us)
    ),
    "the_runs_own_settings_change_nothing": altered(
        invariants, "make_plan", lambda plan: replace(plan, step_change_ms=0.001)
    ),
    "all_advice_agrees": altered(build, "rank_changes", lambda changes: changes[::-1]),
    "no_rate_exceeds_the_link": altered(matching, "_share_link", lambda times_us: times_us / 4),
    "the_peak_does_not_grow": altered(blocks, "_lifetimes", lambda both: (both[0], both[1] * 0 + both[1].max())),
}


@pytest.mark.parametrize("invariant", FAULTS)
def test_each_invariant_notices_a_fault(invariant, monkeypatch):
    monkeypatch.setattr(*FAULTS[invariant])

    run = load_run(str(EXAMPLES / "slow-link"), LoadOptions(use_cache=False, jobs=1))

    assert invariant in violations(run, link_bytes_per_s=LINKS["slow-link"])


def test_ddps_advice_on_a_sharded_job_is_noticed(monkeypatch):
    monkeypatch.setattr(*altered(build, "write_verdict", lambda verdict: f"{verdict} Raise `bucket_cap_mb`."))

    run = load_run(str(EXAMPLES / "fsdp2"), LoadOptions(use_cache=False, jobs=1))

    assert "only_ddp_gets_ddps_advice" in violations(run)


def test_a_kernel_that_is_dropped_from_its_call_is_noticed(monkeypatch):
    monkeypatch.setattr(*altered(calls, "_share_batched_kernels", lambda found: found[1:]))
    counted_right = simulate(Job())
    uncounted = simulate(Job(), lambda traces: {rank: replace(own, stray_kernels=0) for rank, own in traces.items()})

    assert counted_right.report.ranks[0].unmatched_kernels == 1
    assert "every_kernel_has_a_call_or_is_reported" in violations(uncounted)
