"""A Lightning Trainer on a small perceptron with random data, with accumulation, mixed precision and clipping.

torchrun --nproc-per-node 2 demo/train_with_lightning.py --logdir logs/lightning --record
ddp-buckets run --logdir logs/lightning -- torchrun --nproc-per-node 2 demo/train_with_lightning.py
"""

import argparse

import lightning
import torch
from job import choose_accelerator, local_ranks
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.strategies import DDPStrategy
from networks import perceptron
from torch.utils.data import DataLoader, TensorDataset

from ddp_buckets_plugin.recorder import record

WIDTH = 512


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = perceptron(WIDTH, depth=5)

    def training_step(self, batch: list[torch.Tensor], batch_index: int) -> torch.Tensor:
        inputs, labels = batch
        loss = torch.nn.functional.cross_entropy(self.network(inputs), labels)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Record(lightning.Callback):
    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        record(trainer.strategy.model or module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logdir", help="use Lightning's profiler, into this folder; leave it out under the launcher")
    parser.add_argument("--record", action="store_true", help="add the recorder's record to those traces")
    args = parser.parse_args()

    trainer = lightning.Trainer(
        accelerator=choose_accelerator(),
        devices=local_ranks(),
        strategy=DDPStrategy(bucket_cap_mb=2),
        max_steps=8,
        accumulate_grad_batches=2,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        profiler=PyTorchProfiler(args.logdir, "profile", record_shapes=True) if args.logdir else None,
        callbacks=[Record()] if args.record else [],
        logger=False,
        enable_checkpointing=False,
    )
    dataset = TensorDataset(torch.randn(1024, WIDTH), torch.randint(10, (1024,)))
    trainer.fit(Classifier(), DataLoader(dataset, batch_size=16))


if __name__ == "__main__":
    main()
