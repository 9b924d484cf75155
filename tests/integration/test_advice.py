"""Every line of code that we offer is taken from the output and run, on the real gloo job that drew it."""

import gc
import io
import logging
import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ddp_buckets_plugin.advice.findings.registry import RULES
from ddp_buckets_plugin.advice.findings.rule import Figures
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import Net, backward, profile_steps, train_step
from tests.support.faulty_jobs import WIDTH, Paced, Work
from tests.support.framework_advice import check_the_plan, follow_the_advice, profiled
from tests.support.gloo import run_ranks
from tests.support.planning import balance_of, plan_of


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


def as_if_on_a_slow_link(report, buckets_exposed):
    """A test cannot slow the loopback, so the job's own report is given an exposed time that draws the advice."""
    exposed_us = report.summary.step_us + 1e6
    communication = replace(
        report.communication, exposed_us=exposed_us, exposed_wait_us=0.0, last_bucket_exposed_us=0.0
    )
    ranks = tuple(
        replace(
            rank,
            typical_step=replace(rank.typical_step, exposed_us=exposed_us),
            bucket_times=tuple(replace(times, exposed_us=exposed_us * buckets_exposed) for times in rank.bucket_times),
        )
        for rank in report.ranks
    )
    return RULES["exposed-communication"].apply(Figures(replace(report, communication=communication, ranks=ranks)))


def sent_bytes(run):
    return sum(row.total_bytes for row in run.report.ranks[0].communication)


def compress(folder):
    before = train(wrap(Net()), folder / "before")
    model = wrap(Net())
    exec(as_if_on_a_slow_link(before.report, buckets_exposed=True).code, {"model": model})
    return sent_bytes(train(model, folder / "after")) / sent_bytes(before), None


def normed():
    return nn.Sequential(Net(), nn.BatchNorm1d(10))


def stop_broadcasting(folder):
    before = train(wrap(normed()), folder / "before")
    argument = quoted(as_if_on_a_slow_link(before.report, buckets_exposed=False).fix, "broadcast_buffers")
    after = train(wrap(normed(), argument), folder / "after")
    return [len(run.report.ranks[0].communication) for run in (before, after)], None


def reduce_in_the_background(folder):
    def train_with(argument, folder):
        def step(model, optimizer):
            work = eval(f"dist.all_reduce(torch.ones(1 << 19), {argument})")
            train_step(model, optimizer)
            return work and work.wait()

        return as_if_on_a_slow_link(train(wrap(Net()), folder, step).report, buckets_exposed=False).fix

    argument = quoted(train_with("", folder / "before"), "async_op")
    return argument, "async_op" in train_with(argument, folder / "after") or None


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


def split_the_batch(folder):
    dataset, net = torch.randn(48 * 9, 8), nn.Linear(8, 8)
    # Sleeping stands in for work, so that a busy machine hardly changes the ratio.
    net.register_forward_hook(lambda _, __, output: Work.apply(output, 0.003 * (1 + 2 * dist.get_rank()) * len(output)))
    model, batches = wrap(net), iter(dataset.split(24))
    before = train(model, folder / "before", lambda *_: model(next(batches)).mean().backward())
    code, names = balance_of(before).code, {"dataset": dataset}
    exec(code, names)
    each_epoch, each_step = re.findall(r"^#.*?: (.*)$", code, re.MULTILINE)
    exec(each_epoch, names | {"epoch": 0})
    batches = enumerate(names["loader"])

    def step(*_):
        names["step"], batch = next(batches)
        names["loss"] = model(batch).mean()
        exec(each_step, names)
        names["loss"].backward()

    after = train(model, folder / "after", step)
    gain = 1 - after.report.summary.step_us / before.report.summary.step_us
    return (finding_of(before, "uneven-load").id, gain > 0.25), None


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
    return (before.report.strategy, len(before.report.units), sizes[0] == sizes[1]), finding_of(after, found.id)


def wrap_again_after_unfreezing(folder):
    net = Net()
    net.head.requires_grad_(False)
    names = {"model": wrap(net), "DistributedDataParallel": DistributedDataParallel}
    net.head.requires_grad_(True)
    found = finding_of(train(names["model"], folder / "before"), "unsynced-gradients")
    exec(quoted(found.fix, "model.module"), names)
    return (found.id, train(names["model"], folder / "after").report.sync.status), None


class SlowSamples(Dataset):
    """Two ranks that take turns never both have a long sample."""

    def __init__(self, load_s=0.0, long=8):
        self.load_s, self.lengths = load_s, [long if index % 4 in (1, 2) else 8 for index in range(40)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(self.load_s)
        return torch.ones(self.lengths[index], WIDTH)


def train_on(loader, folder, chore=lambda step, model: None, active=4):
    batches = enumerate(loader)

    def step(model, _):
        number, batch = next(batches)
        model(batch).sum().backward()
        chore(number, model)

    return train(wrap(Paced(0.03)), folder, step, skip=2, active=active)


def load_in_workers(folder):
    found = finding_of(train_on(DataLoader(SlowSamples(0.06)), folder / "before"), "input-bound")
    loader = eval(f"DataLoader(SlowSamples(0.06), multiprocessing_context='fork', {found.code.splitlines()[-1]})")
    left = finding_of(train_on(loader, folder / "after"), found.id)
    return found.id, left and left.cost_us_per_step > found.cost_us_per_step / 2


def group_by_length(folder):
    dataset, rank = SlowSamples(long=48), dist.get_rank()
    found = finding_of(
        train_on(DataLoader(dataset, sampler=range(rank, 40, 2)), folder / "before"), "shifting-straggler"
    )
    names = {"lengths": dataset.lengths, "batch_size": 1, "world_size": 2, "rank": rank, "epoch": 0, "pad": torch.stack}
    exec(found.code, names := {**names, "dataset": dataset})
    return found.id, finding_of(train_on(names["loader"], folder / "after"), found.id)


def collect_together(folder):
    def pause_at_each_collection(phase, _):
        time.sleep(0.15 * (phase == "start"))

    def make_garbage(step, _):
        if step % 2 == dist.get_rank():
            _ = [[] for _ in range(30_000)]

    def as_advised(step, model):
        exec(found.code, {"step": step})
        make_garbage(step, model)

    thresholds = gc.get_threshold()
    gc.collect()
    gc.set_threshold(20_000)
    gc.callbacks.append(pause_at_each_collection)
    found = finding_of(train_on(DataLoader(SlowSamples()), folder / "before", make_garbage), "shifting-straggler")
    after = train_on(DataLoader(SlowSamples()), folder / "after", as_advised)
    gc.callbacks.pop()
    gc.set_threshold(*thresholds)
    gc.enable()
    return found.change.action, finding_of(after, found.id)


def save_in_the_background(folder):
    class SlowDisk(io.BytesIO):
        def flush(self):
            time.sleep(0.3)

    def train_with(code, folder):
        def chore(step, model):
            if step % 3 == 0 and dist.get_rank() == 0:
                exec(code, {"model": model, "path": SlowDisk()})

        return finding_of(train_on(DataLoader(SlowSamples()), folder, chore, active=6), "periodic-stall")

    found = train_with("import torch\ntorch.save(model.state_dict(), path)", folder / "before")
    left = train_with(found.code, folder / "after")
    return found.severity, left and left.cost_us_per_step > found.cost_us_per_step / 2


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
    "table": (stop_broadcasting_a_table, (), "DDP broadcasts 4 MiB of buffers in every step"),
    "metrics": (stack_the_metrics, (), "25 small collectives are sent one by one in every step"),
    "by hand": (let_ddp_average, (), ("manual", 12, True)),
    "unfrozen": (wrap_again_after_unfreezing, (), ("unsynced-gradients", "synced")),
    "balance": (split_the_batch, (), ("uneven-load", True)),
    "workers": (load_in_workers, (), "input-bound"),
    "lengths": (group_by_length, (), "shifting-straggler"),
    "gc": (collect_together, (), "Collect garbage rarely, and on all ranks at once"),
    "checkpoint": (save_in_the_background, (), "warning"),
    "accelerate": (accumulate_under_accelerate, (), "redundant-sync"),
    "plan": (paste_the_plan, (False,), {(False, True)}),
    "plan, accelerate unseen": (paste_the_plan_under_accelerate, (False,), False),
    "plan, accelerate in stacks": (paste_the_plan_under_accelerate, (True,), True),
    # The recorder stays for the rest of the process.
    "plan, recorded": (paste_the_plan, (True,), {(False, True)}),
    "accelerate, recorded": (lambda folder: (follow_the_advice("accelerate", folder), None), (), "accelerate"),
}


def all_jobs(root):
    return {name: job(root / name, *arguments) for name, (job, arguments, _) in JOBS.items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(all_jobs, 2, tmp_path_factory.mktemp("advice"))[0]


@pytest.mark.parametrize("name", JOBS)
def test_the_advice_runs_and_removes_what_drew_it(results, name):
    drawn, left = results[name]

    assert drawn == JOBS[name][2]
    assert not left
