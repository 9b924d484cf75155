"""Read a link of known speed, with the probe and from a DDP run, on a loopback that is limited to each given rate.

Both directions share that rate, so send/recv should read all of it and a 2-rank all-reduce half. Needs Linux, root and
iproute2. Exits with 1 if a reading is more than 10% off.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.slow_link import add_slow_link_argument, slow_link_of
from benchmarks.timed_ranks import run_on_ranks, trace, warm_up
from ddp_buckets_plugin import load
from ddp_buckets_plugin.readers.link_tests import read_probe_results
from ddp_buckets_plugin.recorder.probe_job import ProbeOptions, probe_group
from ddp_buckets_plugin.schema.report import RunReport

LARGEST_ERROR = 0.10
WIDTH = 1536
LAYERS = 6
TRACED_STEPS = 3


def job(folder: Path) -> None:
    probe_group(ProbeOptions(logdir=folder / "probe", rounds=3), torch.device("cpu"))
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = DistributedDataParallel(layers, bucket_cap_mb=8)
    trace(warm_up(lambda: model(torch.randn(4, WIDTH)).sum().backward()), folder / "ddp", TRACED_STEPS)


def readings(folder: Path) -> Iterator[tuple[str, float]]:
    """Yield what was read, in bytes per second."""
    (results,) = (folder / "probe").glob("*.json")
    for test in read_probe_results(results.read_bytes(), results.name):
        yield f"probe's table, {test.operation}", test.samples[-1].size_bytes / test.samples[-1].time_us * 1e6
    for run in load(str(folder)).runs:
        yield from _report_readings(run)


def _report_readings(run: RunReport) -> Iterator[tuple[str, float]]:
    for series in run.communication.bandwidth:
        if series.fit:
            yield f"{run.name} run, fitted rate, {series.name}", series.fit.algbw_bytes_per_s
    for rank in run.ranks:
        for row in rank.communication:
            if row.algbw_bytes_per_s:
                yield f"{run.name} run, stats of rank {rank.rank}, {row.name}", row.algbw_bytes_per_s


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.link", description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[400, 1000], help="the rates (default: 400 1000)")
    parser.add_argument("--record", type=Path, metavar="DIR", help="only record into DIR, on the link as it is")
    add_slow_link_argument(parser)
    args = parser.parse_args()
    if args.record:
        run_on_ranks(functools.partial(job, args.record))
        return 0
    errors = []
    print("| Link | Reading | MB/s | Expected | Error |\n|---|---|---|---|---|")
    for mbit in args.mbit:
        with tempfile.TemporaryDirectory() as folder:
            record = [sys.executable, "-m", "benchmarks.link", "--record", folder]
            subprocess.run([slow_link_of(parser, args), f"{mbit}mbit", *record], check=True)
            for name, bytes_per_s in readings(Path(folder)):
                expected = mbit * 1e6 / 8 / (2 if "all_reduce" in name else 1)
                errors.append(bytes_per_s / expected - 1)
                print(
                    f"| {mbit} Mbit/s | {name} | {bytes_per_s / 1e6:.1f} | {expected / 1e6:.1f} | {errors[-1]:+.1%} |"
                )
    return 0 if max(map(abs, errors)) <= LARGEST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
