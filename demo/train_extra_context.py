"""Why one GPU holds more memory than the others: every rank touches GPU 0. This needs two GPUs or more.

torchrun --nproc-per-node 2 demo/train_extra_context.py            the mistake
torchrun --nproc-per-node 2 demo/train_extra_context.py --fixed    the cure
"""

import io

import torch
import torch.distributed as dist
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import vgg16_bn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record

BATCH_SIZE, IMAGE_SHAPE = 32, (3, 224, 224)
#: DDP waits for the GPU in each of its first ten steps.
SKIPPED_STEPS = 12


def checkpoint_from_rank_0(model: torch.nn.Module) -> io.BytesIO:
    """Stands in for a file that rank 0 saved earlier: its tensors remember that they were on GPU 0."""
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    shared = [saved.getvalue()]
    dist.broadcast_object_list(shared, src=0)
    return io.BytesIO(shared[0])


def main() -> None:
    parser = argument_parser(__doc__, "extra-context")
    parser.add_argument("--fixed", action="store_true", help="pass map_location to torch.load")
    args = parser.parse_args()

    with process_group() as device:
        if device.type != "cuda" or dist.get_world_size() < 2:
            raise SystemExit("This needs two ranks with a GPU each. `ddp-buckets demo` has a simulated run of it.")
        with device:
            network = vgg16_bn()
        first_layer = network.get_submodule("features.0")
        # The mistake. Without map_location each rank loads onto GPU 0, and its context there outlives the tensors.
        state = torch.load(checkpoint_from_rank_0(first_layer), map_location=device if args.fixed else None)
        first_layer.load_state_dict(state)
        del state
        torch.cuda.empty_cache()

        model = DistributedDataParallel(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
        record(model, optimizer)

        for _ in profiled_steps(args, SKIPPED_STEPS):
            train_step(model, optimizer, *random_batch(BATCH_SIZE, IMAGE_SHAPE, device))


if __name__ == "__main__":
    main()
