"""Jobs that train more than one thing, on gloo, against their own weights and optimizers."""

import functools

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support import several_models as jobs
from tests.support.gloo import run_ranks
from tests.support.invariants import violations

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Return a job's run, rank 0's truth, and whether the ranks' weights ended equal."""
    folder = tmp_path_factory.mktemp("models")
    first, second = run_ranks(jobs.trace_jobs, 2, folder)

    @functools.cache
    def look_up(job):
        name = job.__name__
        return load_run(str(folder / name), LoadOptions(jobs=1)), first[name], first[name]["sum"] == second[name]["sum"]

    return look_up


@pytest.mark.parametrize(
    ("job", "wrappers", "syncs"),
    [
        (jobs.twins, 2, 1),
        (jobs.recorded_twins_that_keep_their_gradients, 2, 1),
        (jobs.twins_that_accumulate, 2, 2),
        (jobs.one_model_that_accumulates, 1, 2),
    ],
)
def test_two_copies_of_a_model_are_not_one_that_sends_twice(traced, job, wrappers, syncs):
    run, truth, _ = traced(job)
    buckets = run.report.buckets

    assert (buckets.wrappers, buckets.syncs_per_step, buckets.agreement) == (wrappers, syncs, "exact")
    assert buckets.total_bytes == truth["parameter_bytes"]
    assert ("redundant-sync" in {finding.id for finding in run.report.findings}) == (syncs > 1)
    assert run.report.settings["no_sync"].value == "False"
    assert not violations(run)


@pytest.mark.parametrize(
    "job",
    [
        jobs.twins,
        jobs.two_sharded_models,
        jobs.unwrapped_probe,
        jobs.penalty_on_real_images,
        jobs.sharded_with_a_perturbed_activation,
    ],
)
def test_the_parameters_are_those_of_all_models_and_of_no_input(traced, job):
    run, truth, _ = traced(job)
    memory = run.report.ranks[0].memory

    assert (memory.parameter_bytes, memory.optimizer_bytes) == (truth["parameter_bytes"], truth["optimizer_bytes"])


@pytest.mark.parametrize(("job", "samples"), [(jobs.sam, None), (jobs.one_model_that_accumulates, 4 * jobs.BATCH)])
def test_a_pass_whose_gradients_are_cleared_may_be_over_the_same_batch(traced, job, samples):
    assert traced(job)[0].report.summary.samples_per_step == samples


def test_a_wrapper_beside_a_sharded_model_does_not_pass_for_all_parameters(traced):
    memory = traced(jobs.fsdp_beside_ddp)[0].report.ranks[0].memory

    assert memory.parameter_bytes is None
    assert "sharded" in memory.unknown["parameter_bytes"]


@pytest.mark.parametrize(
    ("job", "stays_equal", "verdict"),
    [
        (jobs.optimised_input, True, "trained_input"),
        (jobs.sharded_with_a_perturbed_activation, True, "unused"),
        (jobs.penalty_under_a_large_fused_optimizer, True, "unused"),
        (jobs.loose_temperature_and_a_logged_loss, False, "unexplained"),
        (jobs.recorded_unwrapped_probe, False, "outside_wrapper"),
        (jobs.unwrapped_probe, False, "outside_wrapper"),
        (jobs.sharded_with_a_chunked_loss, True, "unused"),
        (jobs.assigned_gradients, False, "assigned"),
    ],
)
def test_the_verdict_fits_the_weights(traced, job, stays_equal, verdict):
    run, _, is_equal = traced(job)
    sync = run.report.sync

    assert (is_equal, sync.reason or sync.cause or sync.status) == (stays_equal, verdict)
