"""A `transformers` Trainer on a small GPT-2 with random data, accumulation, mixed precision and clipping.

torchrun --nproc-per-node 2 demo/train_with_transformers.py --logdir logs/trainer --record
ddp-buckets run --logdir logs/trainer -- torchrun --nproc-per-node 2 demo/train_with_transformers.py
"""

import argparse
import tempfile
from typing import Any

import torch
from job import choose_accelerator
from torch.profiler import profile, schedule, tensorboard_trace_handler
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from ddp_buckets_plugin.recorder import record


class Profile(TrainerCallback):
    def __init__(self, logdir: str) -> None:
        self.profiler = profile(
            schedule=schedule(wait=2, warmup=1, active=4, repeat=1),
            on_trace_ready=tensorboard_trace_handler(logdir, use_gzip=True),
            record_shapes=True,
        )

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.profiler.start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.profiler.step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.profiler.stop()


class Record(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        record(self.trainer.model_wrapped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logdir", help="profile into this folder; leave it out under the launcher")
    parser.add_argument("--record", action="store_true", help="add the recorder's record to those traces")
    args = parser.parse_args()

    model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_positions=32, n_embd=128, n_layer=3, n_head=4))
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (256, 32))]
    with tempfile.TemporaryDirectory() as output_dir:
        settings = TrainingArguments(
            output_dir,
            max_steps=8,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            bf16=True,
            max_grad_norm=1.0,
            ddp_bucket_cap_mb=1,
            use_cpu=choose_accelerator() == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model=model, args=settings, train_dataset=dataset)
        if args.logdir:
            trainer.add_callback(Profile(args.logdir))
        if args.record:
            trainer.add_callback(Record(trainer))
        trainer.train()


if __name__ == "__main__":
    main()
