"""What to do about each cause of a hang or a crash."""

from ddp_buckets_plugin.questions.ending.faults import KILLED
from ddp_buckets_plugin.schema.ending import Ending

_LAUNCH = "Run the job with `ddp-buckets run`, which saves every rank's calls and stack while it hangs."
_EVEN_OUT = (
    "Give every rank the same number of batches, as `DistributedSampler` does, or run the loop inside "
    "`with model.join():`."
)
_SLOW = (
    "If it is only slow, as an evaluation or a checkpoint can be, share that work among the ranks or pass a longer "
    "`timeout` to `init_process_group`."
)
_NETWORK = (
    "Run it with `NCCL_DEBUG=INFO` to see the transport, and test the link alone with "
    "`torchrun -m ddp_buckets_plugin.probe`."
)
_FIXES = {
    "exception": "Fix that error. Whatever the other ranks print afterwards only follows from it.",
    "out_of_memory": "Lower the batch on each rank and accumulate gradients, or recompute activations.",
    "nccl_memory": (
        "NCCL allocates outside PyTorch's cache, at a group's first call of each kind. Make that call early, as with "
        "`device_id` in `init_process_group`, or call `torch.cuda.empty_cache()` before it."
    ),
    "same_gpu": "Call `torch.cuda.set_device(local_rank)` first, and start no more ranks on a host than it has GPUs.",
    "worker_died": (
        "A worker that dies without an error has most often run out of host memory, or of shared memory, of which "
        "Docker gives little without `--shm-size`. Check `dmesg`, and lower `num_workers` or `prefetch_factor`."
    ),
    "nccl": f"NCCL itself failed, so suspect the network and the host before the model. {_NETWORK}",
    "cuda": (
        "CUDA reports an error at a later call than the one that caused it. Run with `CUDA_LAUNCH_BLOCKING=1` to see "
        "the line. If it is always the same GPU, check that card's errors in `dmesg`."
    ),
    "unused": (
        "If they are never used, remove them or set `requires_grad_(False)` before wrapping the model. If they are "
        "used only in some steps, pass `find_unused_parameters=True`."
    ),
    "ready_twice": (
        "Pass `use_reentrant=False` to `torch.utils.checkpoint`, and use no parameter outside the wrapper's `forward`."
    ),
    "model_differs": "Build the same model on every rank before wrapping it, with sizes that no rank's data sets.",
    "killed": "Run it with `PYTHONFAULTHANDLER=1`, which prints the stack of a process that crashes in native code.",
    "exited": "Make all ranks leave together: all-reduce the decision to stop, and act on the result.",
    "stuck": f"Find what blocks that rank. {_SLOW}",
    "silent": (
        "The process is dead, is stopped, or holds Python's lock in native code. Check its host's `dmesg`, and while "
        "it hangs, see its stack with `py-spy dump --native`."
    ),
    "behind": "Its GPU stopped or failed. Look for Xid errors in that host's `dmesg`, and run without that card.",
    "batch_fewer": _EVEN_OUT,
    "batch_more": _EVEN_OUT,
    "skipped_backward": (
        "Skip a batch on all ranks or on none: all-reduce the decision first. A pass under `no_sync` looks the same, "
        "so all ranks must also accumulate alike."
    ),
    "lone_forward": (
        "Evaluate `model.module`, which makes no collective, or evaluate on all ranks. If that pass was a further "
        "training batch, give every rank the same number."
    ),
    "calls_differ": (
        "Make the same calls on every rank, in the same order and with the same shapes. Move a collective out of any "
        "branch that depends on the rank or on its data."
    ),
    "first_collective": (
        "Suspect the link and not the model: nothing was ever carried. Try `NCCL_P2P_DISABLE=1` on one host, and set "
        f"`NCCL_SOCKET_IFNAME` across hosts. {_NETWORK}"
    ),
    "link": f"The script is not at fault as far as its calls show, so suspect a link or a GPU. {_NETWORK}",
}
_HOST_MEMORY = (
    "Check `dmesg` on its host. Ask the scheduler for more memory, or use fewer `DataLoader` workers, since every rank "
    "starts its own."
)
_NO_SUCH_GPU = (
    "The rank asked for a GPU that it cannot see. Start no more ranks on a host than `CUDA_VISIBLE_DEVICES` leaves it "
    "GPUs, and choose the GPU by `LOCAL_RANK`, not by the global rank."
)
CODE = {
    "skipped_backward": (
        "skip = (~loss.isfinite()).float()  # Or whatever else makes a rank skip.\n"
        "torch.distributed.all_reduce(skip)\n"
        "if skip:\n"
        "    continue"
    ),
}


def fix_for(ending: Ending) -> str:
    cause, is_launched = ending.cause or "unknown", "launcher" in ending.evidence
    if cause in ("killed", "unknown") and ending.exit_status == KILLED:
        return _HOST_MEMORY
    if cause == "timeout" and ending.via == "rendezvous":
        return "Check that every rank started, and that each reaches `MASTER_ADDR` and `MASTER_PORT`."
    if ending.phrase == "invalid device ordinal":
        return _NO_SUCH_GPU
    if cause not in _FIXES:
        return "Read the job's log, and put it in the run's folder with every host's files." if is_launched else _LAUNCH
    fix = _FIXES[cause]
    is_training = ending.waiting_call and ending.waiting_call.via in ("backward", "buffers")
    if cause == "calls_differ" and is_training and not is_launched:
        fix += " A rank that ran out of batches, or skipped a backward pass, looks the same."
    return f"{fix} {_LAUNCH}" if cause in ("stuck", "calls_differ") and not is_launched else fix
