"""Hold the plans for memory to reruns on the paper GPU, and time the table of what fits.

    python -m benchmarks.fit promises|graphs|crashes|settings|times|table [--seed N]

The jobs' sizes are drawn from the seed, so a new seed gives jobs that played no part in tuning.
`graphs` compiles each compiled job three times, and can take over ten minutes with an empty cache.
"""

import argparse
import gc
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.plan import FitOption, WhatIf
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support import fit_jobs, gloo
from tests.support.fit_jobs import Job

LEAST_SHARE, PEAK_ERROR, TIME_ERROR, LONGEST_TABLE_S = 0.92, 0.05, 0.10, 1.0
#: Enough to keep the GPU busier than a profiled host, so that the host's speed does not decide a step's time.
SLOWDOWN = 40
#: A card that any of the jobs fits, and what the paper GPU takes of a card for CUDA and NCCL.
LARGEST_CARD_MIB, CONTEXT_MIB = 1 << 20, 600
#: Each is crossed with sizes that are drawn at random.
TRAITS: list[dict[str, Any]] = [
    {},
    {"vocabulary": 152_064},
    {"checkpointing": True},
    {"lora": True},
    {"strategy": "fsdp2"},
    {"lora": True, "checkpointing": True, "half_weights": True},
    {"passes": 2, "fused": False},
    {"strategy": "zero_redundancy", "autocast": False},
    {"strategy": "fsdp2", "checkpointing": True, "vocabulary": 100_352},
    {"views": True, "expandable": True},
    {"vocabulary": 256_000, "checkpointing": True, "batch": 1, "mib": 40960},
    {"passes": 3, "views": True},
]
IMAGE_NETS = ("resnet50", "resnext50_32x4d", "mobilenet_v2", "vit_b_32", "convnext_tiny", "resnet18")
#: These are launched. torch can graph only layers whose arguments are all tensors.
GRAPHED: list[tuple[str, dict[str, Any]]] = [
    ("gpt", {"graphs": "layers"}),
    ("mlp", {"graphs": "layers", "autocast": False}),
    ("gpt", {"graphs": "step", "vocabulary": 128_256, "fused": False, "mib": 40960}),
    ("resnet18", {"graphs": "step"}),
    ("gpt", {"graphs": "compiled"}),
    ("llama", {"graphs": "compiled"}),
]


def drawn_job(chance: random.Random, net: str, **trait: Any) -> Job:
    if net in fit_jobs.IMAGE_NETS:
        return Job(net=net, vocabulary=1000, batch=chance.randrange(12, 40), mib=chance.randrange(8000, 32000), **trait)
    job = Job(
        net=net,
        width=64 * chance.randrange(10, 24),
        layers=chance.randrange(3, 6),
        vocabulary=chance.randrange(10_000, 50_000),
        length=64 * chance.randrange(4, 12),
        batch=chance.randrange(2, 7),
        mib=chance.choice((16384, 24576, 40960)),
    )
    return job._replace(**trait)


def traced(job: Job, recorded: bool = True, slowdown: float = 1) -> Analysis:
    with tempfile.TemporaryDirectory() as folder:
        if job.graphs:
            assert fit_jobs.launch(job, folder, slowdown), f"{job} does not run"
        else:
            # Sizes that are drawn at random may not fit at all.
            while not fit_jobs.run(job, 3, folder, recorded, slowdown):
                assert job.batch > 1, f"{job} does not run"
                job = job._replace(batch=job.batch // 2)
        analysis = load_run(folder, LoadOptions(use_cache=False, jobs=1)).analysis
        make_plan(analysis, WhatIf())  # While the traces are there.
        return analysis


def described(job: Job) -> str:
    return " ".join(f"{name}={value}" for name, value in job._asdict().items() if value != Job._field_defaults[name])


def promises(chance: random.Random) -> Iterator[tuple[str, bool]]:
    """Every other job is planned from a plain trace."""
    jobs = [drawn_job(chance, net, **trait) for trait in TRAITS for net in chance.sample(("gpt", "llama", "neox"), 2)]
    for number, job in enumerate([*jobs, *(drawn_job(chance, net) for net in IMAGE_NETS)]):
        yield kept_promise(job, recorded=number % 2 == 0)


def graphs(chance: random.Random) -> Iterator[tuple[str, bool]]:
    return (kept_promise(drawn_job(chance, net, **trait)) for net, trait in GRAPHED)


def kept_promise(job: Job, recorded: bool = True) -> tuple[str, bool]:
    promised = make_plan(traced(job, recorded), WhatIf()).max_batch_size or 0
    if not (promised and fit_jobs.run(job._replace(batch=promised), steps=1)):
        return f"{described(job)}: {promised} promised, does not run", False
    if job.graphs == "compiled":
        # Each batch is compiled anew, so only the smallest that would miss the target is tried.
        more = math.floor(promised / LEAST_SHARE) + 1
        runs = fit_jobs.run(job._replace(batch=more), steps=1) is not None
        return f"{described(job)}: {promised} promised, and {more} {'runs too' if runs else 'does not run'}", not runs
    # A batch can run where a smaller one fails, so this looks past the first failure.
    batch, largest, failed, stride = promised, promised, math.inf, promised // 40 + 1
    while (batch := batch + stride) <= largest + 2 * stride:
        runs = fit_jobs.run(job._replace(batch=batch), steps=1) is not None
        largest, failed = (batch, failed) if runs else (largest, min(failed, batch))
    outcome = f"{promised / largest:.1%} of {largest}" + f", though {failed} fails" * (failed < largest)
    return f"{described(job)}: {promised} promised, {outcome}", promised >= LEAST_SHARE * largest


def crashes(chance: random.Random) -> Iterator[tuple[str, bool]]:
    """Each job gets a card that is too small for it, and then the first settings that its crash advises."""
    jobs = [drawn_job(chance, chance.choice(("gpt", "llama", "neox")), **trait) for trait in TRAITS]
    for drawn in [*jobs, *(drawn_job(chance, net) for net in IMAGE_NETS[:3])]:
        sizes = [drawn._replace(batch=times * drawn.batch) for times in (1, 4, 16)]
        job = chance.choice([*sizes, drawn._replace(batch=1, length=4096)])._replace(mib=LARGEST_CARD_MIB)
        needed_mib = fit_jobs.run(job, steps=1)["peak_bytes"] / MIB
        job = job._replace(mib=CONTEXT_MIB + round(needed_mib * chance.uniform(0.5, 0.98)))
        with tempfile.TemporaryDirectory() as folder:
            assert not fit_jobs.launch(job, folder), f"{job} runs"
            table = make_plan(load_run(folder, LoadOptions(use_cache=False, jobs=1)).analysis, WhatIf()).table
        if not (table and table.options):
            is_right = bool(table) and not _least_runs(job)
            yield f"{described(job)}: nothing advised, and {'nothing' if is_right else 'something'} runs", is_right
            continue
        first = table.options[0]
        runs = fit_jobs.run(_as_advised(job, first), steps=1) is not None
        is_hedged = "may not fit" in table.summary
        outcome = "runs" if runs else "does not run, as it warned" if is_hedged else "does not run"
        yield f"{described(job)}: {first.label} {outcome}", runs or (is_hedged and not _least_runs(job))


def _least_runs(job: Job) -> bool:
    least = job._replace(batch=1, passes=min(job.batch * job.passes, 2), checkpointing=True, strategy="fsdp2")
    return fit_jobs.run(least, steps=1) is not None


def _as_advised(job: Job, option: FitOption) -> Job:
    changed = option.what_if
    quarter = max(job.batch // 4, 1) if "a quarter of the batch" in option.label else job.batch
    return job._replace(
        strategy=changed.strategy or job.strategy,
        batch=changed.batch_size or quarter,
        passes=min(job.passes * (changed.accumulation or job.batch // quarter), 2),
        checkpointing=changed.checkpointing or job.checkpointing,
    )


def changes(job: Job) -> Iterator[tuple[dict[str, Any], WhatIf]]:
    yield {"checkpointing": not job.checkpointing}, WhatIf(checkpointing=not job.checkpointing)
    yield {"batch": 2 * job.batch}, WhatIf(batch_size=2 * job.batch)
    yield {"views": True}, WhatIf(bucket_views=True)
    yield {"strategy": "zero_redundancy"}, WhatIf(strategy="zero_redundancy")
    yield {"strategy": "fsdp2"}, WhatIf(strategy="fsdp2")
    yield {"autocast": not job.autocast}, WhatIf(autocast=not job.autocast)
    together = {"strategy": "fsdp2", "checkpointing": not job.checkpointing}
    yield together | {"batch": 3 * job.batch}, WhatIf(**together, batch_size=3 * job.batch)  # type: ignore[arg-type]
    if job.net in fit_jobs.TEXT_NETS:
        yield {"length": 2 * job.length}, WhatIf(length=2 * job.length)


def settings(chance: random.Random) -> Iterator[tuple[str, bool]]:
    traits = {"neox": {}, "encoder": {"autocast": False}, "gpt2": {"checkpointing": True}, "convnext_tiny": {}}
    for job in (drawn_job(chance, net, **trait)._replace(mib=81920) for net, trait in traits.items()):
        analysis = traced(job)
        for change, what_if in changes(job):
            fit, truth = make_plan(analysis, what_if).fit, fit_jobs.run(job._replace(**change), steps=1)
            error = fit.peak_bytes / truth["peak_bytes"] - 1 if fit and truth else float("nan")
            yield f"{job.net} {change}: the peak is {error:+.1%} off", abs(error) <= PEAK_ERROR


def times(chance: random.Random) -> Iterator[tuple[str, bool]]:
    """The last job is bound by its host. Bucket views are not judged there: its step varies more than they change."""
    jobs = [drawn_job(chance, "gpt"), drawn_job(chance, "neox", checkpointing=True), drawn_job(chance, "llama")]
    for job, slowdown in zip([*jobs, drawn_job(chance, "gpt2")], (SLOWDOWN, SLOWDOWN, SLOWDOWN, 1), strict=True):
        analysis = traced(job := job._replace(mib=81920), slowdown=slowdown)
        for change, what_if in changes(job):
            plan = make_plan(analysis, what_if)
            if plan.step_ms is None or plan.step_change_ms is None:
                print(f"{'':6} {job.net} {change}: {plan.unknown['step_change_ms']}")
            elif slowdown == SLOWDOWN or "views" not in change:
                truth = fit_jobs.run(job._replace(**change), steps=3, slowdown=slowdown)
                error = (plan.step_ms + plan.step_change_ms) / truth["step_ms"] - 1
                yield f"{job.net} {change}: the step is {error:+.1%} off", abs(error) <= TIME_ERROR


def table(_: random.Random) -> Iterator[tuple[str, bool]]:
    job = Job(layers=84, width=512, length=512, batch=4, passes=10, mib=12000)
    with tempfile.TemporaryDirectory() as folder:
        fit_jobs.run(job, steps=3, folder=folder, recorded=True)
        gc.freeze()  # The viewer has none of torch's objects for the collector to walk.
        analysis = load_run(folder, LoadOptions(use_cache=False, jobs=1)).analysis
        began_s = time.process_time()
        plan = make_plan(analysis, WhatIf())
        cpu_s = time.process_time() - began_s
    reference = analysis.evidence.reference
    sizes = (
        f"{len(reference.reduction.parameters):,} parameters, {(reference.trace.allocations.size_bytes > 0).sum():,}"
    )
    rows = len(plan.table.options) if plan.table else 0
    yield f"{sizes} blocks: a plan with {rows} rows takes {cpu_s:.2f} s of CPU", rows > 1 and cpu_s < LONGEST_TABLE_S


def main() -> int:
    parts: dict[str, Callable[[random.Random], Iterator[tuple[str, bool]]]] = {
        part.__name__: part for part in (promises, graphs, crashes, settings, times, table)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    gloo.PRELOADED += fit_jobs.IMPORTED
    verdicts = []
    for name in args.parts:
        for line, is_met in parts[name](random.Random(args.seed)):
            print(f"{'met' if is_met else 'MISSED':6} {line}", flush=True)
            verdicts.append(is_met)
    print(f"{sum(verdicts)} of {len(verdicts)} met, on simulated GPUs.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
