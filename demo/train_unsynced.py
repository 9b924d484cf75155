"""Replicas that drift apart without an error: the head is frozen while the model is wrapped, and trained afterwards.

torchrun --nproc-per-node 2 demo/train_unsynced.py           the mistake
torchrun --nproc-per-node 2 demo/train_unsynced.py --fixed   wrapped again after unfreezing
"""

from collections import OrderedDict

import torch
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record

WIDTH = 1024


def main() -> None:
    parser = argument_parser(__doc__, "unsynced")
    parser.add_argument("--fixed", action="store_true", help="wrap the model again after unfreezing its head")
    args = parser.parse_args()

    with process_group() as device:
        body = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
        head = nn.Sequential(nn.Linear(WIDTH, 768), nn.ReLU(), nn.Linear(768, 10)).requires_grad_(False)
        model = DistributedDataParallel(nn.Sequential(OrderedDict(body=body, head=head)).to(device))
        record(model)

        head.requires_grad_(True)  # DDP keeps reducing only what was trainable when it was built.
        if args.fixed:
            model = DistributedDataParallel(model.module)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        for _ in profiled_steps(args):
            train_step(model, optimizer, *random_batch(512, (WIDTH,), device))


if __name__ == "__main__":
    main()
