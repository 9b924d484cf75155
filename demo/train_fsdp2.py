"""A stack of residual blocks under FSDP2, with one unit for each block and one for the rest.

torchrun --nproc-per-node 2 demo/train_fsdp2.py                a unit for each block
torchrun --nproc-per-node 2 demo/train_fsdp2.py --one-unit     the mistake of sharding only the whole model
torchrun --nproc-per-node 2 demo/train_fsdp2.py --no-reshard   parameters stay gathered until the backward pass
"""

import torch
import torch.distributed as dist
from job import argument_parser, process_group, profiled_steps, train_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WORDS, WIDTH, LENGTH, BATCH = 4001, 512, 64, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.down(self.up(values).relu())
        return values + change


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.head(self.blocks(self.words(tokens)).mean(dim=1))
        return scores


def main() -> None:
    parser = argument_parser(__doc__, "fsdp2")
    parser.add_argument("--one-unit", action="store_true", help="call fully_shard on the whole model only")
    parser.add_argument("--no-reshard", action="store_true", help="pass reshard_after_forward=False")
    args = parser.parse_args()

    with process_group() as device:
        torch.manual_seed(0)  # FSDP does not broadcast the weights, so every rank must make the same.
        model, mesh = Classifier().to(device), init_device_mesh(device.type, (dist.get_world_size(),))
        for block in () if args.one_unit else model.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=not args.no_reshard)
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())

        torch.manual_seed(dist.get_rank())
        for _ in profiled_steps(args):
            tokens, labels = torch.randint(WORDS, (BATCH, LENGTH)), torch.randint(10, (BATCH,))
            train_step(model, optimizer, tokens.to(device), labels.to(device))


if __name__ == "__main__":
    main()
