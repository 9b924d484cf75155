"""Rank 1 is twice as slow for each sample, so with equal batches rank 0 waits for half of every step.

torchrun --nproc-per-node 2 demo/train_uneven_split.py
ddp-buckets balance logs/uneven-split
torchrun --nproc-per-node 2 demo/train_uneven_split.py --batch-sizes 128 64 --logdir logs/balanced
"""

import torch
import torch.distributed as dist
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import perceptron
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from ddp_buckets_plugin.recorder import UnevenSampler, record

TOKENS, WIDTH = 8, 640
SKIPPED_STEPS = 3


class RepeatedWork(nn.Module):
    """Stands in for a slower device: the same result and gradients, at ``repeats`` times the work."""

    def __init__(self, repeats: int) -> None:
        super().__init__()
        self.network, self.repeats = perceptron(WIDTH, depth=6), repeats

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.network(tokens).mean(dim=1) for _ in range(self.repeats)]).mean(dim=0)


def main() -> None:
    parser = argument_parser(__doc__, "uneven-split")
    parser.add_argument("--batch-sizes", type=int, nargs="+", metavar="N", help="one for each rank (default: 96 each)")
    args = parser.parse_args()

    with process_group() as device:
        model = DistributedDataParallel(RepeatedWork(2 if dist.get_rank() == 1 else 1).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        record(model, optimizer)

        batch_sizes = args.batch_sizes or [96] * dist.get_world_size()
        samples = sum(batch_sizes) * (SKIPPED_STEPS + args.steps)
        dataset = TensorDataset(*random_batch(samples, (TOKENS, WIDTH), device))
        sampler = UnevenSampler(dataset, batch_sizes)
        batches = iter(DataLoader(dataset, batch_sampler=sampler))
        injected = "A real run in which rank 1 computes every sample twice, to stand in for a slower device."
        for step in profiled_steps(args, SKIPPED_STEPS, simulated=injected):
            inputs, labels = next(batches)
            train_step(model, optimizer, inputs, labels, sampler.loss_weight(step))


if __name__ == "__main__":
    main()
