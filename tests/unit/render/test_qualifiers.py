"""What the written report says that its figures cover and lack."""

from tests.support.command_line import ddp_buckets
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.records import header_with_gaps


def test_the_gaps_of_the_records_are_listed_once_with_their_ranks(tmp_path):
    gaps = {0: ["No NVML."], 1: ["No NVML.", "No optimizer."]}
    write_run(tmp_path, Job(ranks={rank: Rank(header=header_with_gaps(*own)) for rank, own in gaps.items()}))

    assert "Not recorded\n- No NVML.\n- On rank 1: No optimizer.\n" in ddp_buckets("report", tmp_path).stdout
