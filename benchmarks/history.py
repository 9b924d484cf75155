"""The size of a long history, and the time and memory that many take to open. Run as ``python -m benchmarks.history``.

The size is that of a real job under the launcher, whose step does next to nothing. The many ranks are copies of its
first steps, each with another description, so every fingerprint is compared.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import MIB, at_most, measure
from ddp_buckets_plugin.model.history_format import MAGIC, WORD_BYTES, Value, text_words

RANKS, STEPS_OF_EACH, MORE_STEPS = 1000, 100_000, 1000
COMMAND = [sys.executable, "-m", "ddp_buckets_plugin"]
#: It has all that the history notes on a CPU: a schedule, buffers, an optimizer's state and clipping.
JOB = """
import sys, torch
from torch._C._distributed_c10d import HashStore
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
net = torch.nn.Linear(2, 2, bias=False)
for number in range(8):
    net.register_buffer(f"buffer{number}", torch.zeros(1))
model = torch.nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
optimizer, inputs = torch.optim.SGD(net.parameters(), momentum=0.9), torch.ones(2)
for step in range(int(sys.argv[1])):
    model(inputs).sum().backward()
    if step % 64 == 0:
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.999999
"""


def first_steps(history: bytes, count: int) -> bytes:
    kinds = np.frombuffer(history, np.uint8)[len(MAGIC) :: WORD_BYTES]
    return history[: len(MAGIC) + WORD_BYTES * int(np.flatnonzero(kinds < Value.STEP)[count])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=1_000_000, help=f"of the real job; above {STEPS_OF_EACH + MORE_STEPS:,}"
    )
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as top:
        one, many, cache = Path(top, "one"), Path(top, "many"), {"DDP_BUCKETS_CACHE": str(Path(top, "cache"))}
        subprocess.run([*COMMAND, "run", "--logdir", one, "--", sys.executable, "-c", JOB, str(steps)], check=True)
        history = next(one.glob("*.history")).read_bytes()
        start = first_steps(history, STEPS_OF_EACH)
        many.mkdir()
        for rank in range(RANKS):
            (many / f"rank{rank}.0.history").write_bytes(start + text_words({"rank": rank, "world_size": RANKS}))
        cold = measure([*COMMAND, "report", many], cache)
        more = first_steps(history, STEPS_OF_EACH + MORE_STEPS)[len(start) :]
        for file in many.iterdir():
            with file.open("ab") as stream:
                stream.write(more)
        grown = measure([*COMMAND, "report", many], cache)
    figures = [
        at_most(f"{steps:,} steps, for each million", len(history) / steps * 1e3, 10_000, " kB"),
        at_most(f"{RANKS:,} ranks of {STEPS_OF_EACH:,} steps, CPU time", 1e3 * cold.cpu_s, 10_000, " ms"),
        at_most("The same, wall time", 1e3 * cold.wall_s, 10_000, " ms"),
        at_most("The same, memory", cold.peak_mib, (1 << 30) / MIB, " MiB"),
        at_most(f"{MORE_STEPS:,} steps later, against the first time", grown.cpu_s / cold.cpu_s, 1),
    ]
    print("| Figure | Measured | Target |\n|---|---|---|")
    for figure in figures:
        print(f"| {figure.label} | {figure.value} | {figure.target} |")
    return int(not all(figure.met for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
