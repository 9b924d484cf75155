"""Made-up logs, snapshots and listings in the forms of torch, NCCL, gpustat and AMD's tools. Sizes are in MiB."""

import pickle

from ddp_buckets_plugin.model.units import MIB
from tests.support.logdirs import only_report

SECRET = "hf_madeUpToken"
_ADVICE = "See documentation for Memory Management"


def size(mib):
    return f"{mib / 1024:.2f} GiB" if mib > 1024 else f"{mib:.2f} MiB" if mib else "0 bytes"


def oom(
    requested=2048, allocated=37888, unused=128, others=(), gpu=0, own="this", outside=1024, total=40960, middle=""
):
    """As torch 2.2 and later write it. ``others`` are pairs of pid and size; ``own`` is its pid in a container."""
    own_mib = allocated + unused + outside
    who = "Including non-PyTorch memory, this process" if own == "this" else f"Process {own}"
    rows = [*(f"Process {pid} has {size(mib)}" for pid, mib in others), f"{who} has {size(own_mib)}"]
    free = total - own_mib - sum(mib for _, mib in others)
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size(requested)}. GPU {gpu} has a total "
        f"capacity of {size(total)} of which {size(free)} is free. {''.join(f'{row} memory in use. ' for row in rows)}"
        f"{middle}Of the allocated memory {size(allocated)} is allocated by PyTorch, and {size(unused)} is reserved by "
        f"PyTorch but unallocated. {_ADVICE}\n"
    )


def nccl(rank, world_size=4, per_host=4, network="IB", via=None, first_pid=700):
    gpu = rank % per_host
    said = [
        f"Using network {network}",
        *([f"Channel 00/0 : {rank}[{gpu}] -> 0[0] {via}"] if via else []),
        f"ncclCommInitRank comm 0x5a rank {rank} nranks {world_size} cudaDev {gpu} nvmlDev {gpu} "
        "busId 1a000 commId 0x3c - Init COMPLETE",
    ]
    return "".join(f"node{rank // per_host}:{first_pid + rank}:900 [{gpu}] NCCL INFO {line}\n" for line in said)


def all_nccl(world_size=4, **options):
    return "".join(nccl(rank, world_size, **options) for rank in range(world_size))


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def report_on(folder, files):
    """``files`` is by name, or else the text of one log."""
    return only_report(write_files(folder, files if isinstance(files, dict) else {"train.log": files}))


def finding_of(report, id):
    return next((finding for finding in report.findings if finding.id == id), None)


def _frames(file, line, name):
    return [
        {"filename": "??", "line": 0, "name": "torch::unwind::unwind()"},
        {"filename": file, "line": line, "name": name},
    ]


def snapshot(activation_mib=300, device=0, failure=None, unused_mib=20):
    """A model of 100 MiB, and one step whose peak is in the backward pass. ``failure`` is asked and free."""
    model = [
        *_frames("/env/site-packages/torch/nn/modules/module.py", 9, "_apply"),
        *_frames("/home/me/train.py", 12, "main"),
    ]
    forward = _frames("/home/me/net.py", 40, "forward")
    backward = [
        *_frames("", 0, "torch::autograd::generated::MmBackward0::apply(x)"),
        *_frames("", 0, "torch::autograd::Engine::run"),
    ]
    reserved_mib = 200 + activation_mib + unused_mib

    def entry(action, address, mib, frames=()):
        return {"action": action, "addr": address * MIB, "size": mib * MIB, "stream": 0, "frames": list(frames)}

    history = [
        entry("segment_alloc", 0, reserved_mib),
        entry("alloc", 0, 100, model),
        entry("alloc", 200, activation_mib, forward),
        entry("alloc", 100, 100, backward),
        *([{"action": "oom", "size": failure[0] * MIB, "device_free": failure[1] * MIB}] if failure else []),
        entry("free_requested", 200, activation_mib),
        entry("free_completed", 200, activation_mib),
    ]
    blocks = [
        {"size": mib * MIB, "requested_size": mib * MIB, "state": state, "frames": frames}
        for mib, state, frames in (
            (100, "active_allocated", model),
            (100, "active_allocated", backward),
            (reserved_mib - 200, "inactive", []),
        )
    ]
    segment = {
        "device": device,
        "address": 0,
        "total_size": reserved_mib * MIB,
        "segment_pool_id": (0, 0),
        "blocks": blocks,
    }
    return {"segments": [segment], "device_traces": [*[[] for _ in range(device)], history]}


def pickled(**options):
    return pickle.dumps(snapshot(**options))


#: Two GPUs of 16,384 MiB. Processes 41 and 42 hold 4,096 MiB on one each, and 42 also holds 512 on the first.
LISTINGS = {
    "gpustat.txt": (
        "node7  Tue Mar  3 10:15:02 2026  535.104.05\n"
        "[0] Example GPU | 61°C,  97 % |  4608 / 16384 MB | me:python/41(4096M) me:python/42(512M)\n"
        "[1] Example GPU | 60°C,  30 %,  97 %,  200 / 300 W |  4096 / 16384 MB | me:python/42(4096M)\n"
    ),
    "gpustat.json": (
        '{"hostname": "node7", "gpus": [{"index": 0, "memory.used": 4608, "memory.total": 16384, "processes": ['
        '{"pid": 41, "gpu_memory_usage": 4096}, {"pid": 42, "gpu_memory_usage": 512}]}, {"index": 1, "memory.used": '
        '4096, "memory.total": 16384, "processes": [{"pid": 42, "gpu_memory_usage": 4096}]}]}\n'
    ),
    "amd-smi.txt": "".join(
        f"GPU: {gpu}\n    MEM_USAGE:\n        TOTAL_VRAM: 16384 MB\n        USED_VRAM: {used} MB\n"
        + "".join(
            f"    PROCESS_INFO:\n        NAME: python\n        PID: {pid}\n        MEMORY_USAGE:\n"
            f"            GTT_MEM: 2.0 MB\n            VRAM_MEM: {held}\n        MEM_USAGE: 0.0 B\n"
            for pid, held in rows
        )
        for gpu, used, rows in (
            (0, 4608, [(41, "4.0 GB"), (42, "512.0 MB")]),
            (1, 4096, [(41, "0.0 B"), (42, "4.0 GB")]),
        )
    ),
    "amd-smi.table.txt": (
        "| AMD-SMI 26.0.0          amdgpu version: 6.14.14  ROCm version: 7.0.0          |\n"
        "| 0000:09:00.0    AMD Instinct MI325X | 0 %      49 °C   0          144/1000 W |\n"
        "|   0       0       3        SPX/NPS1 | 0 %        N/A           4608/16384 MB |\n"
        "| 0000:19:00.0    AMD Instinct MI325X | 0 %      49 °C   0          144/1000 W |\n"
        "|   1       1       2        SPX/NPS1 | 0 %        N/A           4096/16384 MB |\n"
        "| Processes:                                                                   |\n"
        "|  GPU        PID  Process Name          GTT_MEM  VRAM_MEM  MEM_USAGE     CU % |\n"
        "|    0         41  python                 2.0 MB    4.0 GB     4.1 GB    1.0 % |\n"
        "|    0         42  python                 2.0 MB  512.0 MB   0.5 GB    0.0 % |\n"
        "|    1         42  python                 2.0 MB    4.0 GB     4.1 GB    1.0 % |\n"
    ),
    "amd-smi.json": "["
    + ", ".join(
        f'{{"gpu": {gpu}, "mem_usage": {{"total_vram": {{"value": 16384, "unit": "MB"}}, '
        f'"used_vram": {{"value": {used}, "unit": "MB"}}}}, "process_list": ['
        + ", ".join(
            f'{{"process_info": {{"name": "python", "pid": {pid}, '
            f'"memory_usage": {{"vram_mem": {{"value": {mib * MIB}, "unit": "B"}}}}}}}}'
            for pid, mib in rows
        )
        + "]}"
        for gpu, used, rows in ((0, 4608, [(41, 4096), (42, 512)]), (1, 4096, [(42, 4096)]))
    )
    + "]\n",
}
#: ``rocm-smi`` gives only the sum of process 42.
ROCM_SMI = (
    "===== ROCm System Management Interface =====\n"
    + "".join(
        f"GPU[{gpu}]\t\t: VRAM Total Memory (B): {16384 * MIB}\n"
        f"GPU[{gpu}]\t\t: VRAM Total Used Memory (B): {used * MIB}\n"
        for gpu, used in enumerate((4608, 4096))
    )
    + "KFD process information:\nPID\tPROCESS NAME\tGPU(s)\tVRAM USED\tSDMA USED\tCU OCCUPANCY\t\n"
    f"41\tpython\t1\t{4096 * MIB}\t0\t0\t\n42\tpython\t2\t{4608 * MIB}\t0\tUNKNOWN\t\n"
    "PID 41 is using 1 DRM device(s):\n0 \nPID 42 is using 2 DRM device(s):\n0 1 \n"
)
