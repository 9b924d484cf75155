"""VGG16-BN is 528 MiB and the cap is 25 MiB. See why that makes 6 all-reduces and not 22.

torchrun --nproc-per-node 2 demo/train_vgg16.py
"""

import torch
from job import argument_parser, process_group, profiled_steps, random_batch, train_step
from networks import vgg16_bn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record


def main() -> None:
    parser = argument_parser(__doc__, "vgg16")
    parser.add_argument("--bucket-cap-mb", type=float, help="from torch 2.4, passing 25 differs from passing nothing")
    parser.add_argument("--bucket-views", action="store_true", help="set gradient_as_bucket_view")
    parser.add_argument("--batch-size", type=int, help="default: 32 on a GPU, else 4")
    parser.add_argument("--image-size", type=int, help="at least 32; default: 224 on a GPU, else 64")
    args = parser.parse_args()

    with process_group() as device:
        batch_size = args.batch_size or (32 if device.type == "cuda" else 4)
        side = args.image_size or (224 if device.type == "cuda" else 64)
        cap = {} if args.bucket_cap_mb is None else {"bucket_cap_mb": args.bucket_cap_mb}
        model = DistributedDataParallel(vgg16_bn().to(device), gradient_as_bucket_view=args.bucket_views, **cap)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
        record(model, optimizer)

        for _ in profiled_steps(args):
            train_step(model, optimizer, *random_batch(batch_size, (3, side, side), device))


if __name__ == "__main__":
    main()
