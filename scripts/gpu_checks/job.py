"""A training script that knows nothing of DDP Buckets. Each rank writes what is true of it to ``truth<N>.json``."""

import argparse
import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Imported after the group is made, it would keep gloo's threads alive, and one of those can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

#: From this step on, the job measures its own step time.
_STEADY_STEP = 10
#: After it reads the loss, the job launches tiny kernels at the pace of slow Python code. Without that wait, the GPU's
#: queue would hide them. One long pause would not do: that is work on the host, and is reported as such.
_METRICS, _METRIC_S = 100, 1e-4
_TIMEOUT_S, _FOR_GOOD_S = 8, 600
Truth = dict[str, Any]


class Network(nn.Module):
    """Deep, so that a step's launches fill the GPU's queue and the host cannot run many steps ahead."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        layers = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.layers = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x


def train(rank: int, args: argparse.Namespace) -> None:
    truth: Truth = {"pid": os.getpid()}
    device = torch.device("cpu")
    if args.gpu:
        if args.plant_context:
            _, truth["context_line"] = torch.zeros(1, device="cuda:0"), sys._getframe().f_lineno
        truth["visible_gpus"] = torch.cuda.device_count()
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if args.ranks > torch.cuda.device_count():
            os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL lets ranks share a card if it takes them for two hosts.
    store = Path("store").absolute().as_uri()
    dist.init_process_group(args.backend, init_method=store, rank=rank, world_size=args.ranks)
    torch.manual_seed(0)
    network = Network(args.width, args.depth).to(device)
    torch.manual_seed(1 + rank)
    if args.plant_context:
        (in_worker,) = DataLoader(range(1), collate_fn=_is_traced, num_workers=1)  # type: ignore[arg-type]
        truth["traced"] = {"rank": _is_traced(), "worker": in_worker}
    (_replay_graph if args.graph else _train_ddp)(network, device, args, truth)
    values = (parameter.detach().cpu().numpy().tobytes() for parameter in network.parameters())
    truth["device"], truth["weights"] = device.type, hashlib.sha256(b"".join(values)).hexdigest()
    truth["writes_to_weights"] = sum(parameter._version for parameter in network.parameters())
    random_state = torch.cuda.get_rng_state() if args.gpu else torch.get_rng_state()
    truth["random_state"] = hashlib.sha256(random_state.numpy().tobytes()).hexdigest()
    Path(f"truth{rank}.json").write_text(json.dumps(truth))
    dist.barrier()
    dist.destroy_process_group()


def _train_ddp(network: Network, device: torch.device, args: argparse.Namespace, truth: Truth) -> None:
    ddp = DistributedDataParallel(network, device_ids=[device.index] if args.gpu else None)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=1e-4)
    truth["loader_waits_us"], started_s = [], None
    with _own_profiler() if args.own_profiler else contextlib.nullcontext():
        for step in _steps(args, truth["loader_waits_us"]):
            if args.gpu and step == _STEADY_STEP:
                torch.cuda.synchronize()
                started_s = time.perf_counter()
                torch.cuda.reset_peak_memory_stats()
            if args.stuck_in and step == args.stuck_in:
                _get_stuck(args)
            batch_size = args.huge_batch if args.huge_batch and step >= args.huge_from else args.batch
            optimizer.zero_grad()
            loss = ddp(torch.randn(batch_size, args.width, device=device)).square().mean()
            loss.backward()
            if args.read_back:
                loss.item()
                for _ in range(_METRICS):
                    loss.detach().square()
                    time.sleep(_METRIC_S)
            optimizer.step()
    if args.gpu:
        torch.cuda.synchronize()
        truth["step_us"] = started_s and 1e6 * (time.perf_counter() - started_s) / (args.steps - _STEADY_STEP)
        truth["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
        truth["nvml_bytes"] = _nvml_bytes(device)
    names = {id(parameter): name for name, parameter in network.named_parameters()}
    truth["buckets"] = [
        [bucket.buffer().nbytes, [names[id(parameter)] for parameter in bucket.parameters()]]
        for bucket in ddp.reducer._get_zeros_like_grad_buckets()
    ]
    state = (value for own in optimizer.state.values() for value in own.values() if value.device.type == device.type)
    truth["sizes"] = {
        "parameter_bytes": _total_bytes(network.parameters()),
        "gradient_bytes": _total_bytes(each.grad for each in network.parameters() if each.grad is not None),
        "bucket_bytes": sum(size_bytes for size_bytes, _ in truth["buckets"]),
        "optimizer_bytes": _total_bytes(state),
    }


def _get_stuck(args: argparse.Namespace) -> None:
    """The last rank stops for good. The timeout begins only now, as a slow start must not meet it."""
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=_TIMEOUT_S))
    if (rank := dist.get_rank()) == args.ranks - 1:
        truth = {"rank": rank, "step": args.stuck_in, "line": sys._getframe().f_lineno + 2}
        Path("truth0.json").write_text(json.dumps(truth))
        time.sleep(_FOR_GOOD_S)


def _replay_graph(network: Network, device: torch.device, args: argparse.Namespace, _: Truth) -> None:
    """As torch's notes on CUDA graphs do it: three steps on a side stream, a capture, and replays."""
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-4, momentum=0.9)
    inputs = torch.randn(args.batch, args.width, device=device)

    def step() -> None:
        network(inputs).square().mean().backward()
        optimizer.step()

    cuda: Any = torch.cuda
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        for _step in range(3):
            step()
            optimizer.zero_grad()
    cuda.current_stream().wait_stream(stream)
    with cuda.graph(graph):
        step()
    for _step in range(3, args.steps):
        graph.replay()


def _steps(args: argparse.Namespace, waits_us: list[float]) -> Iterator[int]:
    def load_slowly(steps: list[int]) -> int:
        started_s = time.perf_counter()
        time.sleep(args.loader_delay_ms / 1e3)
        waits_us.append(1e6 * (time.perf_counter() - started_s))
        return steps[0]

    steps: Any = range(args.steps)
    return iter(DataLoader(steps, collate_fn=load_slowly) if args.loader_delay_ms else steps)


def _is_traced(*_: object) -> bool:
    return sys.getprofile() is not None


def _own_profiler() -> torch.profiler.profile:
    return torch.profiler.profile(
        record_shapes=True,
        experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=True),
        on_trace_ready=torch.profiler.tensorboard_trace_handler("logs", f"rank{dist.get_rank()}", use_gzip=True),
    )


def _nvml_bytes(device: torch.device) -> int | None:
    """None where NVML does not tell. In a container it may list this process under another pid."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        sizes = {row.pid: row.usedGpuMemory for row in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    except (AttributeError, pynvml.NVMLError):
        return None
    return sizes.get(os.getpid(), next(iter(sizes.values())) if len(sizes) == 1 else None) or None


def _total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--choose-gpus", help="set CUDA_VISIBLE_DEVICES to this, after importing torch")
    for name in ("ranks", "width", "depth", "batch", "steps", "huge-batch", "huge-from", "loader-delay-ms", "stuck-in"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("gpu", "spawn", "plant-context", "read-back", "graph", "own-profiler"):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args()
    if args.choose_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = args.choose_gpus
    if args.spawn:
        spawn(train, (args,), nprocs=args.ranks)  # type: ignore[no-untyped-call]
    else:
        train(int(os.environ.get("RANK", "0")), args)


if __name__ == "__main__":
    main()
