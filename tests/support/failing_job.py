"""A small DDP job in which one rank goes wrong in one step. It knows nothing of DDP Buckets.

Start it with torchrun, or with RANK, WORLD_SIZE and ``--store``. It runs on NCCL where it sees a GPU, and else on gloo.
"""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.support.cards import own_card
from tests.support.failures import FAULTS

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", own_card(RANK, WORLD_SIZE)) if torch.cuda.is_available() else torch.device("cpu")
WIDTH = 96


class Net(nn.Module):
    def __init__(self, has_buffers):
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.extra, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)
        if has_buffers:
            self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, inputs, uses_extra=True):
        hidden = self.body(inputs)
        return self.head(self.extra(hidden) if uses_extra else hidden)


class Batches:
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return self.job.args.steps - (self.job.args.fault == "batch_fewer" and self.job.is_culprit)

    def __getitem__(self, step):
        if self.job.strikes("stuck", step):
            time.sleep(self.job.args.pause_s)  # line: stuck
        if self.job.strikes("raises", step) or self.job.strikes("buried", step):
            raise LookupError(f"no label for the secret sample {step}")  # line: raises buried
        return torch.ones(8, WIDTH)


class Job:
    def __init__(self, args):
        self.args, self.is_culprit = args, args.culprit == RANK
        with DEVICE:
            net = Net(args.buffers or args.fault == "lone_forward")
        finds_unused = args.fixed and args.fault == "unused"
        self.model = DistributedDataParallel(net, bucket_cap_mb=0.05, find_unused_parameters=finds_unused)
        self.optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def strikes(self, fault, step):
        return self.args.fault == fault and self.is_culprit and step == self.args.step

    def train(self):
        with self.model.join(enable=self.args.fixed and self.args.fault == "batch_fewer"):
            for step, inputs in enumerate(DataLoader(Batches(self), batch_size=None)):
                self.die(step)
                loss = self.model(inputs.to(DEVICE), not self.strikes("unused", step)).sum()  # line: unused
                if self.skips(step):
                    continue
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.log(step, inputs.to(DEVICE))
        dist.barrier()  # line: batch_fewer

    def die(self, step):
        if self.strikes("killed", step):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.strikes("segfault", step):
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.strikes("exits", step):
            sys.exit(3)  # line: exits
        if self.strikes("holds_lock", step):
            ctypes.PyDLL(None).sleep(int(self.args.pause_s))

    def skips(self, step):
        if not (self.args.fixed and self.args.fault == "skipped_backward"):
            return self.strikes("skipped_backward", step)
        skip = torch.tensor(float(self.strikes("skipped_backward", step)), device=DEVICE)
        torch.distributed.all_reduce(skip)
        return bool(skip)

    def log(self, step, inputs):
        fault, is_fixed = self.args.fault, self.args.fixed
        if self.strikes("lone_call", step) or (is_fixed and fault == "lone_call" and step == self.args.step):
            dist.all_reduce(torch.zeros(2, device=DEVICE))  # line: lone_call
        if fault == "lone_forward" and step == self.args.step:
            if self.is_culprit:
                with torch.no_grad():
                    (self.model.module if is_fixed else self.model)(inputs).sum().item()  # line: lone_forward
            dist.barrier()
        if (self.args.metric or fault in ("other_size", "missed_call")) and (
            is_fixed or not self.strikes("missed_call", step)
        ):
            size = 3 if self.strikes("other_size", step) and not is_fixed else 5
            dist.all_reduce(torch.zeros(size, device=DEVICE))  # line: other_size


def dump_when_blocked(job, prefix):
    """Gloo never dumps by itself, and other tools need its dumps."""
    seen = None
    while True:
        time.sleep(job.args.timeout_s / 4)
        if seen == (seen := dist.group.WORLD._get_sequence_number_for_group()):
            (partial := Path(prefix).parent.parent / f"{RANK}.part").write_bytes(c10d._dump_fr_trace())
            partial.replace(f"{prefix}{RANK}")


def main(args):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    store = args.store and f"file://{args.store}"
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store, rank=RANK, world_size=WORLD_SIZE)
    job = Job(args)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=args.timeout_s))
    if args.dump_prefix and DEVICE.type == "cpu":
        threading.Thread(target=dump_when_blocked, args=(job, args.dump_prefix), daemon=True).start()
    try:
        job.train()
    finally:
        if args.fault == "buried" and job.is_culprit:
            time.sleep(args.pause_s)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=["none", *FAULTS])
    for flag, default in {"--culprit": 1, "--step": 8, "--steps": 12, "--timeout-s": 4, "--pause-s": 600}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--buffers", action="store_true", help="give the model a buffer, which DDP broadcasts")
    parser.add_argument("--metric", action="store_true", help="all-reduce a metric in every step")
    parser.add_argument("--fixed", action="store_true", help="apply the advised fix")
    parser.add_argument("--store", help="a file through which the ranks meet")
    parser.add_argument("--dump-prefix", help="on gloo, save the flight recorder under this name and the rank")
    main(parser.parse_args())
