"""A job that hangs at its very end, because one rank skipped the backward pass of a bad batch several steps before.

ddp-buckets run --logdir logs/hang -- torchrun --nproc-per-node 2 demo/train_hang.py           the mistake
ddp-buckets run --logdir logs/hang -- torchrun --nproc-per-node 2 demo/train_hang.py --fixed   all ranks skip it
"""

import argparse
import math
from datetime import timedelta

import torch
import torch.distributed as dist
from job import process_group, random_batch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, STEPS, BAD_STEP, BAD_RANK = 768, 32, 27, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="let all ranks agree on skipping a batch")
    args = parser.parse_args()

    with process_group(timeout=timedelta(seconds=30)) as device:
        layers = (layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
        model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(WIDTH, 10)).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        for step in range(STEPS):
            inputs, labels = random_batch(1024, (WIDTH,), device)
            if (step, dist.get_rank()) == (BAD_STEP, BAD_RANK):
                inputs.fill_(math.nan)
            loss = nn.functional.cross_entropy(model(inputs), labels)
            skip = (~loss.isfinite()).float()
            if args.fixed:
                dist.all_reduce(skip)
            if skip:
                continue
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        dist.barrier()


if __name__ == "__main__":
    main()
