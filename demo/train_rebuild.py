"""What "Reducer buckets have been rebuilt in this iteration" means: a window that starts at the first iteration.

torchrun --nproc-per-node 2 demo/train_rebuild.py             once, which is normal
torchrun --nproc-per-node 2 demo/train_rebuild.py --rewrap    in every step, which is a mistake
"""

import torch
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import perceptron
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record

WIDTH = 1024


def main() -> None:
    parser = argument_parser(__doc__, "rebuild")
    parser.add_argument("--rewrap", action="store_true", help="wrap the model again in every step")
    args = parser.parse_args()

    with process_group() as device:
        model = DistributedDataParallel(perceptron(WIDTH, depth=10).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        record(model, optimizer)

        for step in profiled_steps(args, skip=0):
            if args.rewrap and step > 0:
                # The mistake. Each wrapper has a reducer of its own, and all of them send every gradient.
                model = DistributedDataParallel(model)
            train_step(model, optimizer, *random_batch(512, (WIDTH,), device))


if __name__ == "__main__":
    main()
