"""Record the fixtures of DeepSpeed and Megatron-Core, with what each library's own objects say it holds.

    python -m scripts.record_frameworks [NAME ...]

The project does not depend on either, so install `deepspeed` and `megatron-core` in an environment of their own.
Both run here on gloo and the CPU. Only rank 0's trace is kept.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tests.support.gloo import run_ranks
from tests.support.sharded_jobs import WIDTH, Stack, draw_tokens, record_steps, state_bytes

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "frameworks"
RANKS = 3
#: Elements. The model has 25,000, so both libraries make several buckets.
BUCKET_SIZE = 6000
Truth = dict[str, Any]


def _spy(owner: object, name: str, note: Callable[..., object]) -> None:
    original = getattr(owner, name)

    def spying(*arguments: Any, **options: Any) -> Any:
        note(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, spying)


def deepspeed_job(folder: Path, stage: int, bf16: bool = False, passes: int = 1, **zero: object) -> Truth:
    # Without a local size it sends through gloo, not through a shared-memory library that it would compile.
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "0"}
    import deepspeed

    torch.manual_seed(0)
    net = Stack()
    inner = torch.optim.AdamW(net.parameters())
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": passes,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": BUCKET_SIZE, **zero},
    }
    engine, optimizer, _, _ = deepspeed.initialize(model=net, optimizer=inner, config=settings)
    torch.manual_seed(1 + dist.get_rank())
    units: list[int] = []

    def note_buckets(*_: object, **__: object) -> None:
        for bucket in optimizer.ipg_buckets.values():
            units.extend([bucket.elements * (2 if bf16 else 4)] * bool(bucket.elements))

    if stage == 3:
        for name in ("avg_scatter_contiguous_grads", "avg_scatter_grads"):
            _spy(optimizer, f"_DeepSpeedZeroOptimizer_Stage3__{name}", note_buckets)
    else:
        _spy(optimizer, "reduce_ipg_grads", note_buckets)

    def step() -> None:
        for _ in range(passes):
            units.clear()
            engine.backward(engine(draw_tokens()).float().square().mean())
            engine.step()

    record_steps(step, folder)
    flat = optimizer.fp16_partitioned_groups_flat if stage == 3 else optimizer.bit16_groups_flat
    masters = optimizer.fp32_partitioned_groups_flat if stage == 3 else optimizer.single_partition_of_fp32_groups
    return {
        "version": deepspeed.__version__,
        "units": units,
        "parameter_bytes": sum(one.nbytes for one in flat),
        "optimizer_bytes": state_bytes(inner) + sum(one.nbytes for one in masters),
    } | ({"gradient_bytes": optimizer.grad_partitions_flat_buffer.nbytes} if stage == 3 else {})


def _on_the_cpu(make: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
    return make(*arguments, **options | {"device": "cpu"})


def _type_on_a_gpu(tensor: torch.Tensor, original: Callable[..., Any], *arguments: Any) -> Any:
    return original(tensor, *arguments) if arguments else original(tensor).replace("torch.", "torch.cuda.")


def megatron_job(folder: Path, tensor_parallel: int = 1, **options: bool) -> Truth:
    # Its buffers and its optimizer are plain torch, but ask for the current GPU by name.
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
    torch.cuda.is_current_stream_capturing = lambda: False
    import megatron.core as core

    for name in ("tensor", "zeros"):
        setattr(torch, name, partial(_on_the_cpu, getattr(torch, name)))
    from megatron.core import distributed, optimizer, transformer
    from megatron.core import tensor_parallel as split

    core.parallel_state.initialize_model_parallel(tensor_parallel)
    config = transformer.TransformerConfig(
        num_layers=1,
        num_attention_heads=tensor_parallel,
        tensor_model_parallel_size=tensor_parallel,
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    net = Stack()
    if tensor_parallel > 1:
        common = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": True, "skip_bias_add": False}
        for block in list(net.blocks)[:2]:
            block.up = split.ColumnParallelLinear(WIDTH, 70, **common)
            block.down = split.RowParallelLinear(70, WIDTH, input_is_parallel=True, **common)
            for layer in (block.get_submodule("up"), block.get_submodule("down")):
                layer.register_forward_hook(lambda _layer, _inputs, outputs: outputs[0])
    settings = distributed.DistributedDataParallelConfig(bucket_size=BUCKET_SIZE, **options)
    model = distributed.DistributedDataParallel(config, settings, net)
    sharded = settings.use_distributed_optimizer
    torch.Tensor.type = partialmethod(_type_on_a_gpu, torch.Tensor.type)  # type: ignore[method-assign, assignment]
    chosen = optimizer.OptimizerConfig(lr=1e-3, clip_grad=0.0, use_distributed_optimizer=sharded)
    stepper = optimizer.get_megatron_optimizer(chosen, [model])
    torch.manual_seed(1 + core.parallel_state.get_data_parallel_rank())

    def step() -> None:
        model.zero_grad_buffer()
        stepper.zero_grad()
        model(draw_tokens()).square().mean().backward()
        model.finish_grad_sync()
        stepper.step()

    record_steps(step, folder)
    (buffer,) = model.buffers
    return {
        "version": core.__version__,
        "units": [bucket.grad_data.nbytes for bucket in buffer.buckets],
        "parameter_bytes": buffer.param_data.nbytes if sharded else sum(one.nbytes for one in net.parameters()),
        "optimizer_bytes": sum(state_bytes(one.optimizer) for one in stepper.chained_optimizers),
        "bucket_bytes": buffer.grad_data.nbytes,
    }


JOBS: dict[str, Callable[[Path], Truth]] = {
    "deepspeed-1": partial(deepspeed_job, stage=1),
    "deepspeed-1-overlap": partial(deepspeed_job, stage=1, passes=2, overlap_comm=True),
    "deepspeed-2": partial(deepspeed_job, stage=2),
    "deepspeed-2-bf16": partial(deepspeed_job, stage=2, bf16=True, passes=2, overlap_comm=True),
    "deepspeed-2-reduce": partial(deepspeed_job, stage=2, use_multi_rank_bucket_allreduce=False),
    "deepspeed-3": partial(deepspeed_job, stage=3, stage3_param_persistence_threshold=100),
    "megatron": partial(megatron_job, overlap_grad_reduce=True),
    "megatron-one": partial(megatron_job, use_distributed_optimizer=True),
    "megatron-tensor-parallel": partial(
        megatron_job, tensor_parallel=2, overlap_grad_reduce=True, use_distributed_optimizer=True
    ),
}


def record(name: str, folder: Path) -> Truth:
    return JOBS[name](folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--output", type=Path, default=FIXTURES)
    args = parser.parse_args()
    for name in args.names or JOBS:
        folder = args.output / name
        truth = run_ranks(record, 4 if "parallel" in name else RANKS, name, folder)[0]
        for other in folder.glob("rank[1-9]*"):
            other.unlink()
        (folder / "truth.json").write_text(json.dumps(truth) + "\n")


if __name__ == "__main__":
    main()
