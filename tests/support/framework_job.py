"""One small job, written for Lightning, for Accelerate and by hand. It knows nothing of DDP Buckets.

Each way does the same arithmetic, so all end with the same weights.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

# Imported after the group is made, it would keep gloo's threads alive, and one of those can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 26


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(384, 384) for _ in range(3)))


def loss_of(model, step):
    inputs = torch.randn(4, 384, generator=torch.Generator().manual_seed(100 * dist.get_rank() + step))
    return model(inputs).square().mean()


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def weights_of(model):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()


def train(model, optimizer):
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def save_truth(ddp):
    sizes = [bucket.buffer().nbytes for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    Path(f"truth{dist.get_rank()}.json").write_text(json.dumps({"buckets": sizes, "weights": weights_of(ddp)}))


def by_hand():
    ddp = DistributedDataParallel(network())
    train(ddp, optimizer_for(ddp))
    return weights_of(ddp)


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer = accelerator.prepare(model, optimizer_for(model))
    train(model, optimizer)
    save_truth(model)
    accelerator.end_training()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, _batch, step):
            return loss_of(self.network, step)

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_train_end(self):
            save_truth(self.trainer.strategy.model)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(range(2 * STEPS)))


if __name__ == "__main__":
    {"accelerate": with_accelerate, "lightning": with_lightning}[sys.argv[1]]()
