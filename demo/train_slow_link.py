"""A model whose gradients take longer to send than to compute, unless the link is fast.

Run it across two hosts, and put the probe's measure of the link beside it:

torchrun ... demo/train_slow_link.py --logdir logs/slow-link
torchrun ... -m ddp_buckets_plugin.probe --logdir logs/slow-link
"""

import torch
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import perceptron
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record

WIDTH = 1024


def main() -> None:
    parser = argument_parser(__doc__, "slow-link")
    parser.add_argument("--simulated", metavar="TEXT", help="if the link is slowed on purpose, say how")
    args = parser.parse_args()

    with process_group() as device:
        model = DistributedDataParallel(perceptron(WIDTH, depth=10).to(device))
        optimizer = torch.optim.AdamW(model.parameters())
        record(model, optimizer)

        for _ in profiled_steps(args, simulated=args.simulated):
            train_step(model, optimizer, *random_batch(256, (WIDTH,), device))


if __name__ == "__main__":
    main()
