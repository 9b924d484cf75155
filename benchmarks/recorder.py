"""The cost of a step outside the window, under the launcher. Run as ``python -m benchmarks.recorder``.

One model takes steps in turn with our patches and with torch's own functions, then a second time without them to show
the noise. That is done before the launcher's window and again after it. The clock is the training thread's CPU time in
a job of one rank: nothing of ours runs in another thread then, and waiting for peers would only make our share smaller.
"""

import inspect
import operator
import random
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW

TARGET_PCT = 1.0
#: The launcher does more in a job's first ten steps, which no window or timing uses.
SETTLING_STEPS = 12
#: Width, layers, batch size, whether each parameter has its own optimizer, and rounds. The cost is fixed for each step
#: and each optimizer, so short steps are the worst case.
MODELS = ((512, 4, 128, False, 400), (64, 150, 64, False, 300), (16, 1500, 4, True, 40))

#: All that we change in a step: DDP's ``forward`` and the optimizer's ``step``.
Setup = tuple[Any, Any]


def measure(width: int, layers: int, batch_size: int, is_split: bool, rounds: int) -> bool:
    """Print a row, and return whether it meets the target."""
    ddp = DistributedDataParallel(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
    inputs = torch.randn(batch_size, width)
    optimizers = [AdamW([each], lr=0) for each in ddp.parameters()] if is_split else [SGD(ddp.parameters(), 0, 0.9)]
    kind: Any = type(optimizers[0])
    step = kind.step
    ours = (DistributedDataParallel.forward, step)
    plain = (inspect.unwrap(DistributedDataParallel.forward), step.__wrapped__)

    def step_ms(setup: Setup) -> float:
        DistributedDataParallel.forward, kind.step = setup  # type: ignore[method-assign]
        start_s = time.thread_time()
        ddp(inputs).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return (time.thread_time() - start_s) * 1e3

    costs_pct = []
    for _ in ("before", "after"):
        for _ in range(SETTLING_STEPS):
            step_ms(ours)
        setups = {"plain": plain, "ours": ours, "again": plain}
        times: dict[str, list[float]] = {name: [] for name in setups}
        for number in range(rounds):
            for name in random.Random(number).sample(list(setups), len(setups)):
                times[name].append(step_ms(setups[name]))
        ratios = (map(operator.truediv, times[name], times["plain"]) for name in ("ours", "again"))
        costs_pct.append([100 * (statistics.median(each) - 1) for each in ratios])
    (before_pct, _), (after_pct, _) = costs_pct
    noise_pct = max(abs(again_pct) for _, again_pct in costs_pct)
    cells = f"{statistics.median(times['plain']):.1f} ms | {before_pct:+.2f}% | {after_pct:+.2f}% | {noise_pct:.2f}%"
    print(f"| {2 * layers:,} | {len(optimizers):,} | {cells} |")
    return bool(max(before_pct, after_pct) < TARGET_PCT)


def main() -> int:
    if sys.argv[1:]:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        return int(not measure(*MODELS[int(sys.argv[1])]))
    print("| Parameter tensors | Optimizers | Step | Before the window | After it | Noise |\n|---|---|---|---|---|---|")
    sys.stdout.flush()
    misses = 0
    for number, (*_, rounds) in enumerate(MODELS):
        with tempfile.TemporaryDirectory() as folder:
            # The window falls among the settling steps between the two measurements.
            flags = ["--logdir", folder, "--skip", str(SETTLING_STEPS + rounds + 2), "--steps", "1"]
            job = [sys.executable, "-m", "benchmarks.recorder", str(number)]
            misses += subprocess.call([sys.executable, "-m", "ddp_buckets_plugin", "run", *flags, "--", *job])
    print(f"\nTarget: under {TARGET_PCT:g}%. {'Not met' if misses else 'Met'}.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
