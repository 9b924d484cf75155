"""Real jobs on which the usual advice would do harm or nothing, or would blame the wrong thing."""

import functools
import inspect
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support import paper_gpu
from tests.support.ddp_jobs import CAP_MB, WIDTH, Net, backward, profile_steps, reducer_buckets, train_step
from tests.support.framework_advice import findings_of, profiled
from tests.support.gloo import run_ranks
from tests.support.planning import plan_of

PAUSE_S = 0.4
WRITES = {
    "none": lambda net: net.codes.double(),
    "in place": lambda net: net.codes.add_(1),
    "through data": lambda net: net.codes.data.lerp_(net.codes, 0.5),
    "by index": lambda net: net.codes.index_add_(0, torch.tensor([0]), torch.ones(1, 512)),
    "to a slice": lambda net: net.codes[:, :8].copy_(torch.ones(1024, 8)),
    "assigned": torch.no_grad()(lambda net: setattr(net, "codes", 0.9 * net.codes)),
}


def traced(step, folder, **window):
    profile_steps(step, folder, **window)
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1))


def trained(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return traced(lambda: train_step(model, optimizer), folder, active=2)


def only_constant_buffers_lose_their_broadcast(folder):
    for name, write in WRITES.items():
        net = Net()
        net.register_buffer("codes", torch.ones(1024, 512))
        net.register_forward_pre_hook(lambda net, _, write=write: (write(net), None)[1])
        found = findings_of(trained(DistributedDataParallel(net), folder / name))["buffer-broadcast"]
        assert ("broadcast_buffers=False" in found.fix) == (name == "none"), name
        assert name == "none" or (found.change, found.code) == (None, None)


def with_cap(run, **names):
    exec(plan_of(run, bucket_cap_mb=CAP_MB).code.replace("models = [model]", "models = [model, *others]"), names)
    return [one for one in names["model"].modules() if isinstance(one, DistributedDataParallel)]


def a_plan_keeps_the_hook(folder):
    def hooked():
        model = DistributedDataParallel(Net())
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
        return model

    before = trained(hooked(), folder / "seen")
    (model,) = with_cap(before, model=hooked())
    assert (model._get_ddp_logging_data()["comm_hook"], model.bucket_bytes_cap) == (
        "powerSGD_hook",
        int(CAP_MB * 2**20),
    )
    assert "compress_hook" not in plan_of(before, compress=True).code
    (model,) = with_cap(trained(DistributedDataParallel(Net()), folder / "unseen"), model=hooked())
    assert model._get_ddp_logging_data()["comm_hook"] == "powerSGD_hook"


def a_plan_does_not_wrap_a_compiled_wrapper(folder):
    def compiled():
        return torch.compile(DistributedDataParallel(Net()), backend="eager")

    model = compiled()
    (wrapper,) = with_cap(trained(compiled(), folder / "before"), model=model)
    after = trained(model, folder / "after").report
    assert [one.bytes for one in after.buckets.observed] == [size for size, _ in reducer_buckets(wrapper)]
    assert len(after.buckets.observed) > 1
    assert after.sync.status == "synced"


def a_plan_changes_every_wrapper_and_keeps_its_arguments(folder):
    accepted = inspect.signature(DistributedDataParallel).parameters
    arguments = {name: 1 for name in ("dim", "skip_all_reduce_unused_params", "batched_grad_copy") if name in accepted}

    def pair():
        head = DistributedDataParallel(nn.Linear(10, 10), broadcast_buffers=False, **arguments)
        return DistributedDataParallel(Net()), head

    before, (body, head) = trained(nn.Sequential(*pair()), folder), pair()
    with pytest.raises(AssertionError, match="2 DDP wrappers"):
        with_cap(before, model=body, others=[])
    with_cap(before, model=body, others=[head])
    assert body.bucket_bytes_cap == head.bucket_bytes_cap == int(CAP_MB * 2**20)
    assert (body.broadcast_buffers, head.broadcast_buffers) == (True, False)
    assert {name: getattr(head, name) for name in arguments} == arguments


def zero_trains_as_the_optimizer_did(folder):
    code = plan_of(trained(DistributedDataParallel(Net()), folder), strategy="zero_redundancy").code
    for make in (functools.partial(torch.optim.Adagrad, initial_accumulator_value=5.0), torch.optim.AdamW):
        weights = []
        for lines in ("", code):
            torch.manual_seed(0)
            model = DistributedDataParallel(Net())
            exec(lines, names := {"optimizer": make(model.parameters())})
            train_step(model, names["optimizer"])
            weights.append(nn.utils.parameters_to_vector(model.parameters()))
        assert torch.equal(*weights)


def views_alone_leave_the_finding_under_accumulation(folder):
    def accumulating(set_to_none):
        model = DistributedDataParallel(Net(), gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            with model.no_sync():
                backward(model)
            backward(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

        return traced(step, folder / str(set_to_none), active=2)

    half, whole = accumulating(True), accumulating(False)
    assert half.report.ranks[0].memory.gradient_bytes == sum(one.nbytes for one in Net().parameters())
    assert "set_to_none=False" in findings_of(half)["duplicate-gradients"].fix
    assert "duplicate-gradients" not in findings_of(whole)


def zero_runs_under_accelerate(folder):
    from accelerate import Accelerator

    code = plan_of(profiled("accelerate", folder), strategy="zero_redundancy").code
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(Net())
    exec(code, names := {"accelerator": accelerator, "optimizer": torch.optim.Adam(model.parameters())})
    train_step(model, names["optimizer"])
    accelerator.save_state(folder / "state")
    dist.barrier()
    count = len(list(model.parameters()))
    assert len(names["optimizer"].optimizer.optim.state) < count
    assert len(torch.load(folder / "state" / "optimizer.bin")["state"]) == count


def on_batches(loader, folder, first=lambda: None, **window):
    model = DistributedDataParallel(Net())
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), (x for _ in range(99) for x in loader)

    def step():
        first()
        optimizer.zero_grad()
        model(next(batches)).sum().backward()
        optimizer.step()

    return traced(step, folder, **window)


def workers_that_start_again_are_kept_and_not_multiplied(folder):
    def findings(name, skip, **options):
        options |= {"worker_init_fn": lambda _: time.sleep(4 * PAUSE_S), "multiprocessing_context": "fork"}
        loader = DataLoader(torch.ones(6, WIDTH), num_workers=1, **options)
        return findings_of(on_batches(loader, folder / name, skip=skip, active=5))

    for skip in (4, 6):
        found = findings(str(skip), skip)
        assert "input-bound" not in found
        assert "persistent_workers=True" in found["periodic-stall"].code
    left = findings("kept", 4, persistent_workers=True).get("periodic-stall")
    assert not left or "persistent_workers" not in (left.code or "")


def work_after_the_update_is_no_input(folder):
    """Each step ends with the update, as under the launcher, so what follows that opens the next step."""
    loader = DataLoader(torch.ones(99, WIDTH))
    run = on_batches(loader, folder / "always", lambda: time.sleep(PAUSE_S * (dist.get_rank() == 0)), active=5)
    found, longest = findings_of(run)["straggler"], max(run.report.ranks[0].typical_step.causes, key=lambda one: one.us)
    assert (longest.phase, "optimizer phase" in found.title, "loading" in found.fix) == ("optimizer", True, False)

    pauses = iter([0, 0, 0, 0, 0, 5 * PAUSE_S * (dist.get_rank() == 0), 0, 0])
    run = on_batches(loader, folder / "once", lambda: time.sleep(next(pauses)), active=5)
    assert findings_of(run)["periodic-stall"].cost_us_per_step == pytest.approx(1e6 * PAUSE_S, rel=0.3)


def without_a_loader_work_on_the_weights_is_no_input(folder):
    model = DistributedDataParallel(Net())
    optimizer, averages = torch.optim.SGD(model.parameters(), lr=0.01), [one.data.clone() for one in model.parameters()]

    def late_in(average_s, load_s):
        def step():
            for average, weight in zip(averages, model.parameters(), strict=True) if dist.get_rank() == 0 else ():
                time.sleep(average_s / len(averages))
                average.lerp_(weight.data, 0.01)
            time.sleep(load_s * (dist.get_rank() == 0))
            model(torch.ones(1, WIDTH)).sum().backward()
            optimizer.step()

        return findings_of(traced(step, folder / str(load_s), active=5))["straggler"].title

    assert "optimizer phase" in late_in(PAUSE_S, 0)
    assert "input phase" in late_in(0, PAUSE_S)


@pytest.mark.parametrize(
    "check",
    [
        only_constant_buffers_lose_their_broadcast,
        a_plan_keeps_the_hook,
        a_plan_does_not_wrap_a_compiled_wrapper,
        a_plan_changes_every_wrapper_and_keeps_its_arguments,
        zero_trains_as_the_optimizer_did,
        views_alone_leave_the_finding_under_accumulation,
        zero_runs_under_accelerate,
        workers_that_start_again_are_kept_and_not_multiplied,
        work_after_the_update_is_no_input,
        without_a_loader_work_on_the_weights_is_no_input,
    ],
)
@pytest.mark.thorough
def test_on_gloo(check, tmp_path):
    run_ranks(check, 2, tmp_path)


def on_paper_gpus(folder, step):
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[activities.CPU, activities.CUDA],
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}"),
        record_shapes=True,
    ) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    dist.barrier()
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1))


def sharded_and_scaled_jobs(folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    torch.cuda.set_device(dist.get_rank())
    inputs = torch.ones(4, WIDTH, device="cuda")

    def sharded(name, **options):
        model = fully_shard(Net().cuda(), **options)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            for _ in range(2):
                model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        rank = on_paper_gpus(folder / name, step).report.ranks[dist.get_rank()]
        on_gpu = sum(one.to_local().nbytes for one in model.parameters() if one.to_local().is_cuda)
        assert (rank.memory.parameter_bytes, rank.memory.optimizer_bytes) == (on_gpu, 2 * on_gpu)
        assert "input" not in {one.phase for one in rank.typical_step.causes}

    def forward_us(batches, name):
        """The Trainer loads all of a step's batches before its first pass."""
        model = fully_shard(nn.Linear(8192, 8192, device="cuda"))
        optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(4096, 8192, device="cuda")

        def step():
            for _ in list(batches):
                model(batch).sum().backward()
            optimizer.step()

        causes = on_paper_gpus(folder / name, step).report.ranks[0].typical_step.causes
        return sum(one.us for one in causes if (one.cause, one.phase) == ("compute", "forward"))

    assert forward_us(DataLoader(range(3)), "three") == pytest.approx(3 * forward_us(range(1), "one"), rel=0.1)
    sharded("on the GPU")
    sharded("offloaded", offload_policy=CPUOffloadPolicy())

    def places_of_reads(fused):
        model, scaler = nn.Linear(8192, 8192, device="cuda"), torch.amp.GradScaler()
        optimizer, batch = torch.optim.SGD(model.parameters(), fused=fused), torch.ones(1 << 16, 8192, device="cuda")

        def step():
            scaler.scale(model(batch).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        holdups = on_paper_gpus(folder / f"fused {fused}", step).evidence.reference.trace.holdups
        return {place.kind for place in holdups.places}

    assert "scaler" in places_of_reads(fused=False) - places_of_reads(fused=True)


@paper_gpu.needs_paper_gpu
@pytest.mark.thorough
def test_offloaded_bytes_accumulated_passes_and_the_scalers_read_are_put_in_their_place(tmp_path):
    run_ranks(sharded_and_scaled_jobs, 2, tmp_path, gpus={}, backend="nccl")
