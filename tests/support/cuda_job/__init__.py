"""Ordinary NCCL training jobs, each with one known trait, for real GPUs or paper ones.

    torchrun --standalone --nproc-per-node 2 -m tests.support.cuda_job CASE FOLDER [--profile] [--batch N] ...

Each rank writes FOLDER/truth.<rank>.json from torch itself. With --profile it also writes a plain trace; without, start
the job through `ddp-buckets run`.
"""

HEALTHY = {
    "healthy": "DDP, bfloat16 autocast, fused AdamW, clipping",
    "scaler": "float16 with GradScaler and foreach AdamW",
    "accumulate": "four micro-batches under no_sync",
    "recompute": "activation checkpointing",
    "lora": "frozen base, adapters, checkpointing, and an embedding output that requires a gradient",
    "ema": "a frozen copy follows the weights",
    "gan": "two wrappers and two optimizers, in turn",
    "step_in_backward": "no DDP: each parameter has an optimizer, stepped from its hook (one rank)",
    "sync_bn": "SyncBatchNorm (--net convnet or resnet)",
    "compiled": "torch.compile around DDP",
    "graphs": "torch.compile with mode='reduce-overhead'",
    "zero": "ZeroRedundancyOptimizer",
    "fsdp1": "FullyShardedDataParallel, a unit for each block, bfloat16",
    "fsdp2": "fully_shard on each block, bfloat16",
    "offload": "fsdp2 with CPUOffloadPolicy",
    "hsdp": "fsdp2 on a 2 x 2 mesh (four ranks)",
    "tensor": "tensor parallelism with DTensor; the ranks of each of --replicas share one batch",
    "tensor_by_hand": "the same with autograd functions, as in Megatron",
    "pipeline": "a pipeline in each of --replicas (--micro-batches); the last stage has more work",
    "pipeline_1f1b": "the same with torch's Schedule1F1B",
}
FAULTY = {
    "bypass_head": "body and head have a wrapper each, and the head's is bypassed",
    "unfrozen_late": "the last block is frozen while the model is wrapped, and trained afterwards",
    "item": "`.item()` after every block",
    "leak": "every step keeps its logits",
    "load_context": "torch.load without map_location leaves a context on GPU 0",
    "barrier_context": "a barrier before set_device leaves a context on GPU 0",
    "thread_context": "a thread that pins memory without setting its device leaves a context on GPU 0",
}
#: Each goes wrong in one of the last three steps.
FATAL = {
    "short_loader": "the last rank runs out of batches a step early, and waits at a barrier",
    "lone_eval": "rank 0 evaluates alone, through the wrapper, which broadcasts buffers; the others wait at a barrier",
    "lone_metric": "rank 0 alone all-reduces a metric",
    "skipped_batch": "the last rank skips a backward pass, as after a NaN loss, and ends a step early",
    "stuck_input": "the last rank never gets its batch",
    "crash": "the last rank raises an error of its own",
    "unused": "the last block is skipped in one step, without find_unused_parameters",
}
CASES = HEALTHY | FAULTY | FATAL
