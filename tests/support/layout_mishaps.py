"""Scripts whose buckets differ from the prediction, because the reader is told too little or the wrong cap."""

from torch.nn.parallel import DistributedDataParallel

from tests.support.ddp_jobs import trace_steps
from tests.support.habits import stepping
from tests.support.mishaps import join, mishap, network

SIDE = 512


def profiled(is_launched=False, **caps):
    join()
    step = stepping(DistributedDataParallel(network(12, SIDE), **caps), 8, width=SIDE)
    if is_launched:
        for _ in range(8):
            step()
    else:
        trace_steps(step, "run", skip=3)


@mishap(
    "layout-mismatch",
    "used another cap",
    "give none",
    start={"flags": None, "bucket_cap_mb": 5},
    advised={"bucket_cap_mb": None},
)
def is_read_with_another_cap(_):
    profiled(bucket_cap_mb=2)


@mishap(
    "layout-mismatch",
    "`bucket_cap_mb_list`",
    "`ddp-buckets run`",
    start={"flags": None},
    advised={"flags": ("--skip", "3", "--steps", "2")},
)
def has_a_cap_for_each_bucket(found):
    profiled(is_launched=bool(found), bucket_cap_mb_list=[2, 6, 1, 3])
