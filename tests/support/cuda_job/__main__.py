import argparse
import contextlib
import json
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import cuda_job
from tests.support.cards import own_card
from tests.support.cuda_job.networks import NETS
from tests.support.cuda_job.training import Training

#: The job times itself over these, before any profiler starts.
TIMED_STEPS = range(4, 10)
#: DDP waits for the GPU in each of its first ten steps, to time it. The allocator's peak is counted from here.
FIRST_PROFILED_STEP = 12
NUMBERS = {
    "batch": 8,
    "length": 1024,
    "width": 1024,
    "layers": 4,
    "vocabulary": 16000,
    "steps": 27,
    "profiled-steps": 4,
    "timeout": 120,
    "cap": None,
    "micro-batches": 4,
    "replicas": 1,
}


def join_group(args):
    gpu = own_card(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"])))
    if args.case != "barrier_context":
        torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", timeout=timedelta(seconds=args.timeout))
    if args.case == "barrier_context":
        dist.barrier()
        torch.cuda.set_device(gpu)
    elif args.case == "load_context":
        load_a_checkpoint_of_gpu_0(args.folder / "weights.pt", gpu)
    elif args.case == "thread_context":
        thread = threading.Thread(target=lambda: torch.empty(8, device="cuda").cpu().pin_memory())
        thread.start()
        thread.join()


def load_a_checkpoint_of_gpu_0(file, gpu):
    if gpu == 0:
        torch.save(torch.zeros(1 << 20, device="cuda"), file)
    dist.barrier(device_ids=[gpu])
    torch.load(file)
    dist.barrier(device_ids=[gpu])
    if gpu == 0:
        file.unlink()


def make_profiler(args):
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=FIRST_PROFILED_STEP - 1, warmup=1, active=args.profiled_steps, repeat=1),
        record_shapes=True,
        profile_memory=True,
        on_trace_ready=torch.profiler.tensorboard_trace_handler(args.folder, f"rank{dist.get_rank()}", use_gzip=True),
    )


def train(args):
    args.folder.mkdir(parents=True, exist_ok=True)
    join_group(args)
    training, step_ms = Training(args), None
    steps = args.steps - 1 if args.case == "short_loader" and training.is_last_rank else args.steps
    with make_profiler(args) if args.profile else contextlib.nullcontext() as profiler:
        for step in range(steps):
            if step == TIMED_STEPS.start:
                torch.cuda.synchronize()
                began_s = time.perf_counter()
            elif step == TIMED_STEPS.stop:
                torch.cuda.synchronize()
                step_ms = 1000 * (time.perf_counter() - began_s) / len(TIMED_STEPS)
            elif step == FIRST_PROFILED_STEP:
                torch.cuda.reset_peak_memory_stats()
            training.load_batch(step)
            if args.case in cuda_job.FATAL and step == args.steps - 3:
                training.fatal_step()
            else:
                training.step()
            if profiler:
                profiler.step()
    dist.barrier(device_ids=[torch.cuda.current_device()])
    truth = training.truth() | {"step_ms": step_ms}
    (args.folder / f"truth.{dist.get_rank()}.json").write_text(json.dumps(truth, indent=1) + "\n")
    dist.destroy_process_group()


def main(words=None):
    parser = argparse.ArgumentParser(
        description=cuda_job.__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        epilog="\n".join(f"{name}: {text}" for name, text in cuda_job.CASES.items()),
    )
    parser.add_argument("case", choices=cuda_job.CASES, metavar="CASE")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--net", choices=NETS, default="gpt")
    parser.add_argument("--data", choices=("ddp", "fsdp2", "manual"), help="for the cases that split the model")
    for flag in ("profile", "views", "float32", "split-embedding"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag, default in NUMBERS.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    train(parser.parse_args(words))


if __name__ == "__main__":
    main()
