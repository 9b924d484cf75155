"""The replicas drift apart long after the profiled steps, because each rank's scheduler sees only its own loss.

ddp-buckets run --logdir logs/drift -- torchrun --nproc-per-node 2 demo/train_drift.py
"""

import argparse

import torch
import torch.distributed as dist
from job import process_group, random_batch, train_step
from networks import perceptron
from torch.nn.parallel import DistributedDataParallel

WIDTH, BATCH_SIZE = 256, 64
STEPS, VALIDATION_INTERVAL = 600, 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="average the validation loss over the ranks")
    args = parser.parse_args()

    with process_group() as device:
        model = DistributedDataParallel(perceptron(WIDTH, depth=3).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        for step in range(1, STEPS + 1):
            train_step(model, optimizer, *random_batch(BATCH_SIZE, (WIDTH,), device))
            if step % VALIDATION_INTERVAL == 0:
                with torch.no_grad():
                    inputs, labels = random_batch(BATCH_SIZE, (WIDTH,), device)
                    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                if args.fixed:
                    dist.all_reduce(loss)
                scheduler.step(loss.item())


if __name__ == "__main__":
    main()
