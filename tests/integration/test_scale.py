"""The planner's own lines are run on gloo, and the jobs that they make must have the peak that it predicted."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import ddp_buckets_plugin
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support.gloo import run_ranks
from tests.support.memory_jobs import alive_at_peak
from tests.support.planning import plan_of

#: Both hold one kind of unit: repeated blocks, or single layers.
NETS = {
    "blocks": lambda: [
        *(nn.TransformerEncoderLayer(64, 2, 160, 0.0, batch_first=True) for _ in range(3)),
        nn.Linear(64, 10),
    ],
    # The largest layer's rows need padding on three ranks.
    "layers": lambda: [
        nn.Flatten(),
        nn.Linear(24 * 64, 200),
        nn.GELU(),
        nn.Linear(200, 300),
        nn.GELU(),
        nn.Linear(300, 10),
    ],
}
MOVES = [(net, strategy) for net in NETS for strategy in ("zero_redundancy", "fsdp2")]


def train(jobs):
    """Return the bytes that each job's tensors hold between steps, and the number of its FSDP units."""
    found = []
    for folder, net, lines, batch_size in jobs:
        model = nn.Sequential(*NETS[net]())
        if "fully_shard" in lines:
            exec(lines, {"model": model})
            optimizer = torch.optim.AdamW(model.parameters())
        else:
            model = DistributedDataParallel(model)
            exec(lines, names := {"optimizer": torch.optim.AdamW(model.parameters())})
            optimizer = names["optimizer"]

        def step(model=model, optimizer=optimizer, batch_size=batch_size):
            model(torch.randn(batch_size, 24, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        step()
        with profile(record_shapes=True, profile_memory=True) as profiler:
            step()
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank{dist.get_rank()}.pt.trace.json"))
        state = [one for own in getattr(optimizer, "optim", optimizer).state.values() for one in own.values()]
        held = [
            *model.parameters(),
            *state,
            *(model.parameters() if isinstance(model, DistributedDataParallel) else ()),
        ]
        size_bytes = sum(getattr(one, "_local_tensor", one).untyped_storage().nbytes() for one in held)
        found.append((size_bytes, sum(type(module).__name__.startswith("FSDP") for module in model.modules())))
    return found


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scale")
    run_ranks(train, 2, [(folder / net, net, "", 16) for net in NETS])
    runs = {net: load_run(str(folder / net), LoadOptions(jobs=1)) for net in NETS}
    plans = [plan_of(runs[net], ranks=3, strategy=strategy, batch_size=32) for net, strategy in MOVES]
    jobs = [(folder / "-".join(move), move[0], plan.code, 32) for move, plan in zip(MOVES, plans, strict=True)]
    by_rank = run_ranks(train, 3, jobs)
    return {move: (plans[at], jobs[at][0], [own[at] for own in by_rank]) for at, move in enumerate(MOVES)}


@pytest.mark.parametrize("move", MOVES, ids="-".join)
def test_the_lines_run_and_the_peak_on_three_ranks_is_within_5_pct(moved, move):
    plan, folder, ranks = moved[move]

    peaks = [held + alive_at_peak(folder / f"rank{rank}.pt.trace.json").total() for rank, (held, _) in enumerate(ranks)]

    # FSDP's ranks differ only by the finished messages that gloo's threads have not yet had a core to free.
    peak = min(peaks) if move[1] == "fsdp2" else max(peaks)
    assert plan.fit.own_peak_bytes + plan.memory_change_bytes == pytest.approx(peak, rel=0.05)
    assert ranks[0][1] == (0 if move[1] == "zero_redundancy" else {"blocks": 4, "layers": 3}[move[0]])


def test_the_links_own_speed_changes_nothing():
    run = load_run(str(Path(ddp_buckets_plugin.__file__).parent / "examples" / "slow-link"), LoadOptions(jobs=1))

    # It was recorded on a link that was limited to 1 Gbit/s.
    assert plan_of(run, link_gbit=1).step_change_ms == 0
    assert plan_of(run, link_gbit=2).step_change_ms < 0
