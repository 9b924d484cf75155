"""One rank gets its input late, and the others' all-reduces look slow because they wait for it.

torchrun --nproc-per-node 4 demo/train_straggler.py
"""

import time

import torch
import torch.distributed as dist
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import perceptron
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ddp_buckets_plugin.recorder import record

WIDTH = 512


class SlowDisk(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Whole batches, each of which takes ``delay_ms`` longer to read."""

    def __init__(self, delay_ms: float) -> None:
        self.delay_ms = delay_ms

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(self.delay_ms / 1000)
        return random_batch(256, (WIDTH,), torch.device("cpu"))


def main() -> None:
    parser = argument_parser(__doc__, "straggler")
    parser.add_argument("--slow-rank", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--delay-ms", type=float, default=150, help="default: %(default)s")
    args = parser.parse_args()

    with process_group() as device:
        model = DistributedDataParallel(perceptron(WIDTH, depth=4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        record(model, optimizer)

        batches = iter(DataLoader(SlowDisk(args.delay_ms if dist.get_rank() == args.slow_rank else 0), batch_size=None))
        injected = f"A real run in which rank {args.slow_rank} sleeps {args.delay_ms:g} ms while it loads each batch."
        for _ in profiled_steps(args, simulated=injected):
            inputs, labels = next(batches)
            train_step(model, optimizer, inputs.to(device), labels.to(device))


if __name__ == "__main__":
    main()
