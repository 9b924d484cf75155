"""The peak, its prediction and the optimizer's state against real jobs on gloo."""

import json
from collections import Counter

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support.command_line import ddp_buckets
from tests.support.crashes import finding_of
from tests.support.gloo import run_ranks
from tests.support.invariants import violations
from tests.support.memory_jobs import NETS, Job, alive_at_peak, train_all
from tests.support.planning import plan_of

OPTIMIZERS = {
    "plain": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    "foreach": ("Adam", {"foreach": True, "weight_decay": 0.1}),
    "fused": ("AdamW", {"fused": True}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "centred": ("RMSprop", {"centered": True}),
    "rmsprop-momentum": ("RMSprop", {"momentum": 0.9}),
    **{
        name: (name, {})
        for name in ("RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "Adafactor")
    },
}
JOBS = {
    **{f"{net}-{batch}": Job(net, batch) for net in NETS for batch in (4, 16, 64)},
    **{f"{net}-labelled": Job(net, labelled=True) for net in NETS},
    **{f"autocast-{batch}": Job(batch_size=batch, autocast=True) for batch in (16, 48)},
    **{f"views-{batch}": Job(batch_size=batch, bucket_views=True) for batch in (4, 16)},
    **{
        f"keeps-{what}": Job(batch_size=72, steps=3, keeps=what, with_stack=what == "output")
        for what in ("output", "loss", "latest")
    },
    **{
        name: Job(batch_size=1, optimizer=kind, optimizer_options=tuple(options.items()))
        for name, (kind, options) in OPTIMIZERS.items()
    },
    "from-the-start": Job(steps=3, skipped_steps=0),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("peaks")


@pytest.fixture(scope="module")
def truth(folder):
    return run_ranks(train_all, 2, folder, JOBS)[0]


@pytest.fixture(scope="module")
def run_of(folder, truth):
    return lambda name: load_run(str(folder / name), LoadOptions())


def parts(run):
    return Counter({part.category: part.bytes for part in run.report.ranks[0].memory.at_peak.parts})


@pytest.mark.parametrize("net", NETS)
def test_each_category_is_within_2_pct_of_the_peak_of_the_real_storages(folder, truth, run_of, net):
    real = truth[f"{net}-labelled"]
    expected = alive_at_peak(folder / f"{net}-labelled" / "rank0.pt.trace.json")
    expected.update({name: real[name] for name in ("parameters", "buckets", "optimizer")})
    tolerance = 0.02 * expected.total()

    run = run_of(f"{net}-16")

    assert expected["activations"] > 5 * tolerance
    for name in {*expected, *parts(run)}:
        assert parts(run)[name] == pytest.approx(expected[name], abs=tolerance), name
    # Torch's profiler leaves out workspaces, so its own peak may be at another moment.
    for ours, theirs in {"parameters": "PARAMETER", "optimizer": "OPTIMIZER_STATE", "gradients": "GRADIENT"}.items():
        assert parts(run)[ours] == pytest.approx(real["by_torch"].get(theirs, 0), abs=tolerance), ours
    assert violations(run) == {}


@pytest.mark.parametrize(("job", "batch"), [*((net, batch) for net in NETS for batch in (4, 64)), ("autocast", 48)])
def test_the_peak_at_another_batch_is_predicted_within_3_pct(folder, run_of, job, batch):
    plan = json.loads(ddp_buckets("plan", folder / f"{job}-16", "--batch-size", batch, "--json").stdout)

    real = run_of(f"{job}-{batch}").report.ranks[0].memory.at_peak
    assert parts(run_of(f"{job}-16")).total() + plan["memory_change_bytes"] == pytest.approx(real.bytes, rel=0.03)
    assert (plan["fit"]["phase"], plan["step_change_ms"] > 0, plan["max_batch_size"]) == (real.phase, batch > 16, None)


@pytest.mark.parametrize("batch", [4, 16])
def test_bucket_views_are_predicted_at_any_batch(run_of, batch):
    plan = plan_of(run_of("perceptron-16"), bucket_views=True, batch_size=batch)

    assert plan.fit.peak_bytes == pytest.approx(parts(run_of(f"views-{batch}")).total(), rel=0.001)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizers_state_follows_from_its_operators_or_is_unknown(truth, run_of, name):
    expected = None if name == "Adafactor" else truth[name]["optimizer"]

    assert run_of(name).report.ranks[0].memory.optimizer_bytes == expected


def test_state_and_buckets_that_are_made_in_the_window_count_once_and_are_no_growth(run_of):
    run, steady = run_of("from-the-start"), parts(run_of("perceptron-16"))

    assert parts(run) == pytest.approx(steady, abs=1024)
    assert finding_of(run.report, "memory-growth") is None


def test_kept_outputs_are_growth_and_keeping_less_as_advised_ends_it(run_of):
    leaking, *mended = (run_of(f"keeps-{what}").report for what in ("output", "loss", "latest"))

    found = finding_of(leaking, "memory-growth")
    assert (found.cost_bytes, found.ranks) == (72 * 24 * 10 * 4, (0, 1))
    assert "`aten::linear` in `Sequential_0/Linear_2`" in found.detail
    assert [finding_of(report, "memory-growth") for report in mended] == [None, None]
