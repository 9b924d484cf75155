"""Every line of code that we offer is taken from the output and run, on the real gloo job that drew it.

Advice that only a job's times draw is in test_advice_on_time.py.
"""

import io
import logging
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.advice.findings.registry import RULES
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder import record
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.ddp_jobs import Net, backward, profile_steps, train_step
from tests.support.framework_advice import check_the_plan, follow_the_advice, profiled
from tests.support.gloo import run_ranks
from tests.support.planning import plan_of
from tests.support.step_tables import with_transfer


def analysed(folder):
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1))


def finding_of(run, id):
    return next((finding for finding in run.report.findings if finding.id == id), None)


def quoted(text, word):
    """The piece of code in a sentence that holds a word."""
    return next(code for code in re.findall("`([^`]+)`", text) if word in code)


def wrap(net, *arguments):
    return eval(f"DistributedDataParallel(net, {', '.join(arguments)})")


def train(model, folder, step=train_step, **window):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    profile_steps(lambda: step(model, optimizer), folder, **window)
    return analysed(folder)


def silence_the_rebuild(folder):
    logger, log = logging.getLogger("torch.nn.parallel.distributed"), io.StringIO()
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(log))
    found = finding_of(train(wrap(Net()), folder, skip=0), "buckets-rebuilt")
    before = log.getvalue().count("have been rebuilt")
    exec(quoted(found.fix, "getLogger"))
    train(wrap(Net()), folder / "after", skip=0)
    return before, log.getvalue().count("have been rebuilt") - before


def wrap_once(folder):
    net = Net()
    found = finding_of(train(net, folder / "before", lambda _, opt: train_step(wrap(net), opt)), "repeated-rebuild")
    model = eval(quoted(found.fix, "DistributedDataParallel"), {**globals(), "model": Net()})
    return found.id, finding_of(train(model, folder / "after"), found.id)


def stop_searching(folder, has_unused):
    def net():
        made = Net()
        made.spare = nn.Linear(2, 2) if has_unused else None
        return made

    search = "find_unused_parameters=True"
    found = finding_of(train(wrap(net(), search), folder / "before"), "unused-parameter-search")
    arguments = [quoted(found.fix, "static_graph")] if has_unused else {search} - {quoted(found.fix, "find_unused")}
    return found.id, finding_of(train(wrap(net(), *arguments), folder / "after"), found.id)


def accumulate_without_sending(folder, arguments):
    def every_pass_sends(model, optimizer):
        optimizer.zero_grad()
        for _ in range(3):
            backward(model)
        optimizer.step()

    found = finding_of(train(wrap(Net(), arguments), folder / "before", every_pass_sends), "redundant-sync")
    steps = iter(range(99))

    def as_advised(model, optimizer):
        optimizer.zero_grad()
        names = {"batches": torch.randn(3, 4, 96), "compute_loss": lambda model, batch: model(batch).sum()}
        exec(found.code, {"model": model, "step": next(steps), **names})
        optimizer.step()

    return found.id, finding_of(train(wrap(Net(), arguments), folder / "after", as_advised), found.id)


def accumulate_under_accelerate(folder):
    from accelerate import Accelerator

    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)

    def train_within(line, folder):
        def step(model, optimizer):
            for _ in range(3):
                exec(f"{line}\n    backward(model)", globals(), {"accelerator": accelerator, "model": model})
            optimizer.step()
            optimizer.zero_grad()

        return train(accelerator.prepare(Net()), folder, step)

    found = finding_of(train_within("if True:", folder / "before"), "redundant-sync")
    return found.id, finding_of(train_within(quoted(found.fix, "accumulate(model)"), folder / "after"), found.id)


def paste_the_plan_under_accelerate(folder, with_stack):
    """Without stacks the trace hides the framework, and the plain script's lines must not wrap its wrapper."""
    before = profiled("accelerate", folder / "before", with_stack=with_stack, recorded=False)
    check_the_plan("accelerate", folder, before, recorded=False)
    return "framework" in before.report.settings, None


def follow_all_advice_under_accelerate(folder):
    return follow_the_advice("accelerate", folder), None


def use_views(folder, accumulates):
    def train_with(arguments, clear, folder):
        def step(model, optimizer):
            exec(f"optimizer.{clear}")
            if accumulates:
                with model.no_sync():
                    backward(model)
            backward(model)
            optimizer.step()

        return train(wrap(Net(), arguments), folder, step)

    before = train_with("", "zero_grad()", folder / "before")
    fix = finding_of(before, "duplicate-gradients").fix
    after = train_with(
        quoted(fix, "_view"), quoted(fix, "zero_grad") if accumulates else "zero_grad()", folder / "after"
    )
    peaks = [run.report.ranks[0].memory.peak_allocated_bytes for run in (before, after)]
    return peaks[1] < peaks[0], finding_of(after, "duplicate-gradients")


def as_if_on_a_slow_link(run, role):
    """A test cannot slow the loopback, so the job's own steps are given a transfer that draws the advice."""
    analysis = Analysis(with_transfer(run.evidence, role, 1e7))
    analysis.better_settings, analysis.planner.knows_parameters = [], False
    return RULES["exposed-communication"].apply(analysis)


def sent_bytes(run):
    return sum(row.total_bytes for row in run.report.ranks[0].communication)


def compress(folder):
    before = train(wrap(Net()), folder / "before")
    model = wrap(Net())
    exec(as_if_on_a_slow_link(before, "bucket").code, {"model": model})
    return sent_bytes(train(model, folder / "after")) / sent_bytes(before), None


def normed():
    return nn.Sequential(Net(), nn.BatchNorm1d(10))


def stop_broadcasting(folder):
    before = train(wrap(normed()), folder / "before")
    argument = quoted(as_if_on_a_slow_link(before, "buffers").fix, "broadcast_buffers")
    after = train(wrap(normed(), argument), folder / "after")
    return [len(run.report.ranks[0].communication) for run in (before, after)], None


def reduce_in_the_background(folder):
    def train_with(argument, folder):
        def step(model, optimizer):
            work = eval(f"dist.all_reduce(torch.ones(1 << 19), {argument})")
            train_step(model, optimizer)
            return work and work.wait()

        return as_if_on_a_slow_link(train(wrap(Net()), folder, step), "other").fix

    argument = quoted(train_with("", folder / "before"), "async_op")
    return argument, "async_op" in train_with(argument, folder / "after") or None


def share_zeros_updates(folder):
    def fix_for(net, folder, **options):
        model = wrap(net)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        profile_steps(lambda: train_step(model, optimizer), folder)
        return as_if_on_a_slow_link(analysed(folder), "parameter_broadcast").fix

    argument = quoted(fix_for(Net(), folder / "small"), "_view")
    # Joining calls saves only their latency.
    large = fix_for(nn.Sequential(nn.Linear(96, 1024), nn.Linear(1024, 1024)), folder / "large")
    return argument, argument in large + fix_for(Net(), folder / "after", **eval(f"dict({argument})"))


def paste_the_plan(folder, recorded):
    def pasted(run, **what_if):
        plan, names = plan_of(run, **what_if), {"model": normed()}
        exec(plan.code, names)
        after = train(names["model"], folder / "-".join(map(str, what_if.values())))
        sizes = [[(one.bytes, one.wire_bytes) for one in own] for own in (plan.buckets, after.report.buckets.observed)]
        assert sizes[0] == sizes[1], plan.code
        return after, (names["model"].broadcast_buffers, names["model"].gradient_as_bucket_view)

    model = wrap(normed(), "broadcast_buffers=False", "gradient_as_bucket_view=True")
    if recorded:
        record(model)
    compressed, first = pasted(train(model, folder / "before"), bucket_cap_mb=0.05, compress=True)
    _, second = pasted(compressed, bucket_cap_mb=0.1)
    _, third = pasted(compressed, compress=False)
    return {first, second, third}, None


def stop_broadcasting_a_table(folder):
    def with_table(values):
        net = Net()
        net.register_buffer("mask", torch.ones(values))
        return net

    assert finding_of(train(wrap(with_table(1000)), folder / "small"), "buffer-broadcast") is None
    found = finding_of(train(wrap(with_table(1 << 20)), folder / "before"), "buffer-broadcast")
    after = train(wrap(with_table(1 << 20), quoted(found.fix, "broadcast_buffers")), folder / "after")
    renamed = train(wrap(with_table(1 << 20), quoted(found.fix, "forward_sync")), folder / "renamed")
    return found.title, finding_of(after, found.id) or finding_of(renamed, found.id)


def stack_the_metrics(folder):
    def train_with(code, count):
        def step(model, optimizer):
            train_step(model, optimizer)
            names = {"values": [torch.tensor(float(number)) for number in range(count)]}
            exec(code, names)
            assert [float(value) for value in names["values"]] == [2.0 * number for number in range(count)]

        return finding_of(train(wrap(Net()), folder / f"{len(code)}-{count}", step), "small-collectives")

    one_by_one = "import torch\nfor value in values: torch.distributed.all_reduce(value)"
    assert train_with(one_by_one, 4) is None
    found = train_with(one_by_one, 25)
    return found.title, train_with(found.code, 25)


def let_ddp_average(folder):
    def by_hand(model, optimizer):
        optimizer.zero_grad()
        backward(model)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()

    before = train(Net(), folder / "before", by_hand)
    found, names = finding_of(before, "unbucketed-gradients"), {"model": Net()}
    exec(found.code, names)
    after = train(names["model"], folder / "after")
    sizes = [[one.bytes for one in own] for own in (before.report.buckets.predicted, after.report.buckets.observed)]
    return (before.report.strategy, len(before.report.buckets.observed), sizes[0] == sizes[1]), finding_of(
        after, found.id
    )


def wrap_again_after_unfreezing(folder):
    net = Net()
    net.head.requires_grad_(False)
    names = {"model": wrap(net), "DistributedDataParallel": DistributedDataParallel}
    net.head.requires_grad_(True)
    found = finding_of(train(names["model"], folder / "before"), "unsynced-gradients")
    exec(quoted(found.fix, "model.module"), names)
    return (found.id, train(names["model"], folder / "after").report.sync.status), None


#: Each job with its arguments and what it must find first. The second result, what is left afterwards, must be nothing.
JOBS = {
    "silence": (silence_the_rebuild, (), 1),
    "wrap once": (wrap_once, (), "repeated-rebuild"),
    "no search": (stop_searching, (False,), "unused-parameter-search"),
    "static graph": (stop_searching, (True,), "unused-parameter-search"),
    "no_sync": (accumulate_without_sending, ("",), "redundant-sync"),
    "no_sync, static": (accumulate_without_sending, ("static_graph=True",), "redundant-sync"),
    "views": (use_views, (False,), True),
    "views, accumulating": (use_views, (True,), True),
    "compress": (compress, (), 0.5),
    "buffers": (stop_broadcasting, (), [2, 1]),
    "async": (reduce_in_the_background, (), "async_op=True"),
    "zero": (share_zeros_updates, (), "parameters_as_bucket_view=True"),
    "table": (stop_broadcasting_a_table, (), "DDP broadcasts 4 MiB of buffers in every step"),
    "metrics": (stack_the_metrics, (), "25 small collectives are sent one by one in every step"),
    "by hand": (let_ddp_average, (), ("manual", 12, True)),
    "unfrozen": (wrap_again_after_unfreezing, (), ("unsynced-gradients", "synced")),
    "accelerate": (accumulate_under_accelerate, (), "redundant-sync"),
    "plan": (paste_the_plan, (False,), {(False, True)}),
    "plan, accelerate unseen": (paste_the_plan_under_accelerate, (False,), False),
    "plan, accelerate in stacks": (paste_the_plan_under_accelerate, (True,), True),
    "plan, recorded": (paste_the_plan, (True,), {(False, True)}),
    "accelerate, recorded": (follow_all_advice_under_accelerate, (), "accelerate"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_advice_runs_and_removes_what_drew_it(name, tmp_path):
    job, arguments, expected = JOBS[name]

    drawn, left = run_ranks(job, 2, tmp_path, *arguments)[0]

    assert drawn == expected
    assert not left
