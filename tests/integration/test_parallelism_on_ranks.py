"""Jobs that split their model: on four paper GPUs, and by hand on gloo, whose calls name no group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ddp_buckets_plugin import load
from tests.integration.test_cuda_jobs import truths_of
from tests.support import paper_gpu
from tests.support.cuda_job.split import SumOverGroup
from tests.support.gloo import run_ranks

PROFILE = "--profile --profiled-steps 2 --steps 14"
BATCH, WIDTH = 6, 32


def sizes_of(run):
    return run.parallelism.data, run.parallelism.tensor, run.parallelism.pipeline


@paper_gpu.needs_paper_gpu
@pytest.mark.parametrize(
    ("case", "data"),
    [
        ("tensor", "fsdp2"),
        ("tensor", "manual"),
        ("tensor_by_hand", "ddp"),
        ("pipeline", "ddp"),
        ("pipeline", "manual"),
        ("pipeline_1f1b", "fsdp2"),
    ],
)
def test_two_replicas_of_a_split_model_have_torchs_figures(case, data, tmp_path):
    flags = "--split-embedding" if data == "fsdp2" else ""
    # With six blocks the optimizer's list is too long for the profiler to keep its shapes.
    truths = truths_of(case, tmp_path, f"{PROFILE} --layers 6 --replicas 2 --data {data} {flags}", ranks=4)
    (run,) = load(tmp_path).runs
    is_tensor = case.startswith("tensor")

    assert sizes_of(run) == ((2, 2, 1) if is_tensor else (2, 1, 2))
    assert run.parallelism.replicas == ((((0, 1),), ((2, 3),)) if is_tensor else (((0,), (1,)), ((2,), (3,))))
    assert (run.strategy, run.sync.status, run.problems) == (data, "synced", ())
    assert run.summary.samples_per_step == truths[0]["samples_per_step"]
    for figure in ("parameter_bytes", "optimizer_bytes", "peak_allocated_bytes"):
        assert [getattr(rank.memory, figure) for rank in run.ranks] == [truth[figure] for truth in truths]


@paper_gpu.needs_paper_gpu
@pytest.mark.parametrize("case", ["tensor", "pipeline"])
def test_replicas_that_never_average_their_gradients_drift_apart(case, tmp_path):
    truths = truths_of(case, tmp_path, f"{PROFILE} --replicas 2", ranks=4)
    (run,) = load(tmp_path).runs
    assert (run.sync.status, run.sync.unsynced_bytes) == ("diverging", truths[0]["trained_bytes"])


@paper_gpu.needs_paper_gpu
@pytest.mark.parametrize("case", ["pipeline", "pipeline_1f1b"])
@pytest.mark.thorough
def test_the_advised_micro_batches_gain_what_was_said_and_end_the_finding(case, tmp_path):
    def bubbles(count):
        flags = f"{PROFILE} --batch 8 --width 1024 --length 1024 --micro-batches {count}"
        step_ms = truths_of(case, tmp_path / str(count), flags, slowdown=4)[0]["step_ms"]
        (run,) = load(tmp_path / str(count)).runs
        return step_ms, [one for one in run.findings if one.id in ("pipeline-bubble", "straggler")]

    before_ms, (finding,) = bubbles(2)
    after_ms, left = bubbles(8)

    assert finding.change.action == "Cut the batch into 8 micro-batches instead of 2"
    assert finding.change.gain_us / 1e3 == pytest.approx(before_ms - after_ms, rel=0.2)
    assert left == []


def split_layer(model, x, group, _):
    SumOverGroup.apply(model[2](model[1](SumOverGroup.apply(model[0](x), group, False))), group, True).sum().backward()


def two_stages(model, x, group, other):
    for micro_batch in x.chunk(2):
        if dist.get_rank() < other:
            dist.send((out := model(micro_batch)).detach(), other, group)
            dist.recv(gradient := torch.empty_like(out), other, group)
            out.backward(gradient)
        else:
            dist.recv(given := torch.empty_like(micro_batch), other, group)
            model(given.requires_grad_()).sum().backward()
            dist.send(given.grad, other, group)


def two_stages_on_each_rank(model, x, *_):
    """As under an interleaved schedule."""
    rank, other, passes = dist.get_rank(), dist.get_rank() ^ 1, []
    for stage, layers in ((rank, model[0]), (rank + 2, model[1:])):
        if stage:
            dist.recv(x := torch.empty_like(x), other)
        passes.append((stage, x.requires_grad_(stage > 0), out := layers(x)))
        if stage < 3:
            dist.send(out.detach(), other)
    for stage, given, out in reversed(passes):
        gradient = torch.ones_like(out)
        if stage < 3:
            dist.recv(gradient, other)
        out.backward(gradient)
        if stage:
            dist.send(given.grad, other)


def swap(tensor, other):
    for work in (dist.isend(tensor, other), dist.irecv(torch.empty_like(tensor), other)):
        work.wait()


def gradients_in_a_ring(model, x, _, other):
    model(x).sum().backward()
    for parameter in model.parameters():
        swap(parameter.grad, other)


def gossip(model, x, _, other):
    for parameter in model.parameters():
        swap(parameter.detach(), other)
    model(x).sum().backward()


def summed_statistics(model, x, *_):
    """As a hand-written SyncBatchNorm does, in a job that averages all its gradients."""
    from torch.distributed.nn import all_reduce

    model[2](model[1](all_reduce(model[0](x)))).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def train(folder, passes):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    group, data_group = None, None
    if ranks == 4:
        group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        data_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH))
    optimizer = torch.optim.Adam(model.parameters())
    handler = torch.profiler.tensorboard_trace_handler(folder, f"rank{rank}")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True, on_trace_ready=handler) as profiler:
        for _ in range(4):
            passes(model, torch.randn(BATCH, WIDTH), group, rank ^ 1)
            for parameter in model.parameters() if data_group else ():
                dist.all_reduce(parameter.grad, group=data_group)
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()


@pytest.mark.parametrize(
    ("passes", "ranks", "sizes"),
    [
        (split_layer, 2, (1, 2, 1)),
        (split_layer, 4, (2, 2, 1)),
        (two_stages, 2, (1, 1, 2)),
        (two_stages, 4, (2, 1, 2)),
        (summed_statistics, 2, (2, 1, 1)),
    ],
)
def test_hand_written_code_on_gloo_shows_its_axes(passes, ranks, sizes, tmp_path):
    run_ranks(train, ranks, str(tmp_path), passes)
    (run,) = load(tmp_path).runs

    assert (sizes_of(run), run.summary.samples_per_step, run.sync.status) == (sizes, BATCH * sizes[0], "synced")
    assert {rank.memory.parameter_bytes for rank in run.ranks} == {4 * (33 * 32 + 33 * 20 + 21 * 32)}


def test_ranks_with_several_stages_have_no_figure_that_one_pass_would_give(tmp_path):
    run_ranks(train, 2, str(tmp_path), two_stages_on_each_rank)
    (run,) = load(tmp_path).runs

    assert (sizes_of(run), run.summary.samples_per_step) == ((1, 1, 2), None)
    assert [rank.memory.parameter_bytes for rank in run.ranks] == [None, None]


@pytest.mark.parametrize("passes", [gradients_in_a_ring, gossip])
def test_other_sends_make_no_pipeline_and_no_alarm(passes, tmp_path):
    run_ranks(train, 2, str(tmp_path), passes)
    (run,) = load(tmp_path).runs

    assert (run.parallelism.pipeline or 1, run.sync.status) == (1, "unknown")
    assert {rank.memory.parameter_bytes for rank in run.ranks} == {4 * (33 * 32 + 33 * 20 + 21 * 32)}
