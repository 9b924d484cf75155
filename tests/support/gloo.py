"""Real ranks over loopback, forked from a server process so that torch is imported only once."""

import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from unittest import mock

from tests.support import paper_gpu

# DDP's constructor imports the compiler, which takes as long as torch itself.
PRELOADED = ["torch", "torch._dynamo", "torch._inductor.config", "pytest"]


def run_ranks(function, world_size, *args, gpus=None, hosts=1, backend="gloo", timeout_s=400):
    """Return, by rank, the results of ``function(*args)`` in fresh processes that form the default process group.

    ``function`` must be at the top level of a module, and learns its rank from ``torch.distributed.get_rank()``.
    With ``gpus``, the ranks share a new host with paper GPUs. It holds the options of ``paper_gpu.environment``, if
    any. With several ``hosts``, each gets as many ranks, in their order. On gloo, CUDA is not yet initialised when
    ``function`` starts.
    """
    context = multiprocessing.get_context("forkserver")
    server = _server(on_paper_gpus=gpus is not None)
    processes, ranks = [], {}
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(world_size)}
        if gpus is not None:
            environment |= paper_gpu.environment(folder, **gpus)
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                host, local_rank = divmod(rank, world_size // hosts)
                variables = {**environment, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}
                variables |= paper_gpu.on_host(host) if hosts > 1 else {}
                arguments = (function, args, variables, backend, folder, timeout_s, sender)
                process = context.Process(target=_rank, args=arguments)
                # multiprocessing has one server, and no public way to choose another.
                with mock.patch("multiprocessing.forkserver.connect_to_new_process", server.connect_to_new_process):
                    process.start()
                sender.close()
                processes.append(process)
                ranks[receiver] = rank
            return _collect(ranks, time.monotonic() + timeout_s)
        finally:
            for process in processes:
                process.kill()
                process.join()


@functools.cache
def _server(on_paper_gpus):
    """The paper GPU is loaded before torch, so its ranks need a server of their own."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(PRELOADED)
    with mock.patch.dict(os.environ, paper_gpu.preloading() if on_paper_gpus else {}):
        server.ensure_running()
    return server


def _collect(ranks, deadline):
    results = {}
    while waiting := [receiver for receiver, rank in ranks.items() if rank not in results]:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {[ranks[receiver] for receiver in waiting]} did not finish")
        for receiver in ready:
            try:
                failure, results[ranks[receiver]] = pickle.loads(receiver.recv_bytes())
            except EOFError:
                failure = "it died without a result"
            if failure:
                raise AssertionError(f"rank {ranks[receiver]} failed: {failure}")
    return [results[rank] for rank in sorted(results)]


def _rank(function, args, variables, backend, folder, timeout_s, sender):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=int(variables["RANK"]),
            world_size=int(variables["WORLD_SIZE"]),
            timeout=timedelta(seconds=timeout_s),
        )
        # Plain pickle sends tensors by value. A connection's own would share memory with a process that is ending.
        sender.send_bytes(pickle.dumps((None, function(*args))))
    except BaseException:
        sender.send_bytes(pickle.dumps((traceback.format_exc(), None)))
    # Leaving now would close connections that a slower rank is still reading from.
    multiprocessing.parent_process().join(timeout_s)
