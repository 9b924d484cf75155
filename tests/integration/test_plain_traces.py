"""Real two-rank DDP, profiled without the recorder."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks
from tests.support.random_jobs import run_random_job

SEEDS = range(30)


def run_random_jobs(folder):
    return [run_random_job(seed, folder / str(seed)) for seed in SEEDS]


@pytest.fixture(scope="module")
def random_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    answers = run_ranks(run_random_jobs, 2, folder)[0]
    reports = {report.name: report for report in load(folder).runs}
    return [(reports[str(seed)], *answer) for seed, answer in zip(SEEDS, answers, strict=True)]


def test_random_jobs_have_the_reducers_buckets(random_jobs):
    for report, options, answer in random_jobs:
        observed = report.buckets.observed
        assert [bucket.bytes for bucket in observed] == [size for size, _ in answer], options
        # Bucket views hide the definition order that this mode keeps.
        if not (options["views"] and options["mode"] == "find_unused_parameters"):
            members = [sorted(parameter.shape for parameter in bucket.parameters) for bucket in observed]
            assert members == [shapes for _, shapes in answer], options
            assert [bucket.bytes for bucket in report.buckets.predicted] == [size for size, _ in answer], options
            cap, true_mb = report.buckets.cap, options["cap"] or 25
            assert cap.source == "default" or cap.low_mb < true_mb <= (cap.high_mb or true_mb), options


def test_random_jobs_raise_only_the_findings_of_their_options(random_jobs):
    for report, options, _ in random_jobs:
        found = {finding.id for finding in report.findings}
        searches = options["mode"] == "find_unused_parameters"
        assert not found & {"layout-mismatch", "repeated-rebuild", "redundant-sync"}, options
        assert ("unused-parameter-search" in found) == searches, options
        assert ("buckets-rebuilt" in found) == (not searches and not options["skipped_steps"]), options
        if searches:
            assert bool(report.buckets.unused_parameters) == options["unused"], options


def layers(*widths):
    return nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in pairwise(widths)))


def wrapped(*widths):
    return nn.parallel.DistributedDataParallel(layers(*widths))


def accumulating_without_no_sync():
    model = wrapped(512, 512, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        for _ in range(3):
            model(torch.ones(2, 512)).sum().backward()
        optimizer.step()

    return step


def adversarial():
    generator, critic = wrapped(8, 512, 512), wrapped(512, 1024, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-6) for model in (critic, generator)]

    def step():
        critic(generator(torch.ones(2, 8)).detach()).sum().backward()
        optimizers[0].step()
        critic(generator(torch.ones(2, 8))).sum().backward()
        optimizers[1].step()

    return step


def called_twice():
    model = wrapped(512, 512, 512, 64)
    return lambda: (model(torch.ones(2, 512)) + model(torch.zeros(2, 512))).sum().backward()


def wrapped_afresh():
    module = layers(512, 512, 64)

    def step():
        model = nn.parallel.DistributedDataParallel(module)
        model(torch.ones(2, 512)).sum().backward()

    return step


def evaluated_in_the_loop():
    """Its buckets would also fit two wrappers at the default cap."""
    model = nn.parallel.DistributedDataParallel(layers(512, 512, 512, 512), bucket_cap_mb=1)

    def step():
        model(torch.ones(2, 512)).sum().backward()
        with torch.no_grad():
            model(torch.ones(2, 512))

    return step


class Checkpointed(nn.Module):
    """Each segment's input has the shape of a weight, and neither of its dimensions is the batch size."""

    def __init__(self):
        super().__init__()
        self.embedding, self.segments = nn.Embedding(10, 64), layers(64, 64, 64, 64)

    def forward(self, tokens):
        hidden = self.embedding(tokens).flatten(0, 1)
        for segment in self.segments:
            hidden = checkpoint(segment, hidden, use_reentrant=True)
        return hidden


def checkpointed(wrap):
    model = wrap(Checkpointed())
    return lambda: model(torch.zeros(4, 16, dtype=torch.long)).sum().backward()


#: Each job with its warm-up steps and profiled steps.
LOOPS = {
    "accumulating": (accumulating_without_no_sync, 2, 2),
    "adversarial": (adversarial, 3, 2),
    "called_twice": (called_twice, 3, 2),
    "checkpointed": (lambda: checkpointed(nn.parallel.DistributedDataParallel), 3, 2),
    "checkpointed_alone": (lambda: checkpointed(lambda module: module), 1, 2),
    "evaluated": (evaluated_in_the_loop, 3, 2),
    "first_only": (called_twice, 0, 1),
    "wrapped_afresh": (wrapped_afresh, 1, 3),
}


def run_loops(folder):
    for name, (make_step, warmup, active) in LOOPS.items():
        step = make_step()
        for _ in range(warmup):
            step()
        handler = torch.profiler.tensorboard_trace_handler(str(folder / name), f"rank{dist.get_rank()}")
        schedule = torch.profiler.schedule(wait=0, warmup=0, active=active, repeat=1)
        with torch.profiler.profile(record_shapes=True, schedule=schedule, on_trace_ready=handler) as profiler:
            for _ in range(active):
                step()
                profiler.step()


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    run_ranks(run_loops, 2, folder)
    return {report.name: report for report in load(folder).runs}


def sizes(buckets):
    return [bucket.bytes for bucket in buckets]


def findings(report):
    return {finding.id: finding for finding in report.findings}


def test_accumulating_without_no_sync_is_named_with_its_bytes(loops):
    report, total = loops["accumulating"], (512 * 64 + 512 * 512) * 4
    assert sizes(report.buckets.observed) == [total]
    assert (report.buckets.syncs_per_step, report.buckets.redundant_bytes) == (3, 2 * total)
    assert "3 times" in findings(report)["redundant-sync"].title


def test_a_wrapper_that_sends_in_two_passes_of_a_step_counts_once(loops):
    report = loops["adversarial"]
    assert [(bucket.wrapper, bucket.bytes) for bucket in report.buckets.observed] == [
        (0, (1024 + 512 * 1024) * 4),
        (1, 512 * 512 * 4),
        (1, 8 * 512 * 4),
    ]
    assert report.buckets.agreement == "exact"
    assert all(times.transfer_us for times in report.ranks[0].bucket_times)
    assert "redundant-sync" not in findings(report)


def test_a_wrapper_that_is_called_twice_is_still_one(loops):
    buckets = loops["called_twice"].buckets
    assert (buckets.wrappers, buckets.agreement) == (1, "exact")


def test_a_pass_without_gradients_is_no_second_wrapper(loops):
    buckets = loops["evaluated"].buckets
    assert (buckets.wrappers, buckets.cap.source) == (1, "inferred")
    assert buckets.cap.low_mb < 1 == buckets.cap.high_mb


@pytest.mark.parametrize("name", ["checkpointed", "checkpointed_alone"])
def test_the_inputs_of_reentrant_checkpoints_are_no_parameters(loops, name):
    assert loops[name].ranks[0].memory.parameter_bytes == (10 * 64 + 3 * 64 * 64) * 4


def test_a_first_iteration_is_not_passed_off_as_the_steady_layout(loops):
    buckets = loops["first_only"].buckets
    assert buckets.observed == ()
    assert "before DDP rebuilds" in buckets.unknown["observed"]
    assert sizes(buckets.first_iteration) == [(2 * 512 * 512 + 512 * 64) * 4]
    assert sizes(buckets.predicted) == sizes(loops["called_twice"].buckets.observed)


def test_wrapping_in_the_loop_is_named_even_though_nothing_is_rebuilt(loops):
    report = loops["wrapped_afresh"]
    finding = findings(report)["repeated-rebuild"]
    assert finding.title == "The model was wrapped in DDP 3 times in 3 steps"
    assert finding.cost_us_per_step > 0
    assert "layout-mismatch" not in findings(report)
