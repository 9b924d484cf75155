"""A real job for ``run_ranks`` that writes its traces to a disk and to S3 while a test looks on."""

import boto3

from tests.support.tensorboard import wait_for

WIDTH = 512


def train(logdir, endpoint, gates):
    """Profile steps 3 and 4, and then 8 and 9. Each rank writes a trace only once the test has opened its gate."""
    import torch
    from torch.profiler import profile, schedule, tensorboard_trace_handler

    rank = torch.distributed.get_rank()
    write = tensorboard_trace_handler(str(logdir / "job"), f"rank{rank}", use_gzip=True)
    client = boto3.session.Session().client("s3", endpoint_url=endpoint)

    def write_and_upload(profiler):
        wait_for((gates / f"rank{rank}-step{profiler.step_num}").exists)
        write(profiler)
        latest = max((logdir / "job").glob(f"rank{rank}.*"))
        client.upload_file(str(latest), "live", f"logs/job/{latest.name}")

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH, bias=False))
    windows = schedule(wait=2, warmup=1, active=2, repeat=2)
    with profile(schedule=windows, on_trace_ready=write_and_upload, record_shapes=True) as profiler:
        for _ in range(10):
            model(torch.rand(4, WIDTH)).sum().backward()
            profiler.step()
