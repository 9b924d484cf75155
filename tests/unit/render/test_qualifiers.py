"""What the written report says that its figures cover and lack."""

from tests.support import nvidia_smi
from tests.support.command_line import ddp_buckets
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.records import header_with_gaps


def test_the_gaps_of_the_records_are_listed_once_with_their_ranks(tmp_path):
    gaps = {0: ["No NVML."], 1: ["No NVML.", "No optimizer."]}
    write_run(tmp_path, Job(ranks={rank: Rank(header=header_with_gaps(*own)) for rank, own in gaps.items()}))

    assert "Not recorded\n- No NVML.\n- On rank 1: No optimizer.\n" in ddp_buckets("report", tmp_path).stdout


def test_totals_that_cover_different_things_say_so_by_rank(tmp_path):
    write_run(tmp_path, Job(world_size=3, profile_memory=True, ranks={2: Rank(host="node1")}))
    (tmp_path / "nvidia-smi.node0.txt").write_text(nvidia_smi.table(nvidia_smi.stray_context_cards()))

    text = ddp_buckets("report", tmp_path).stdout

    assert "Total covers the whole GPU on ranks 0 and 1; the allocator on rank 2." in text


def test_notes_on_many_hosts_do_not_crowd_out_the_others(tmp_path):
    write_run(tmp_path, Job(profile_memory=True))
    for number in range(10):
        (tmp_path / f"nvidia-smi.other{number}.txt").write_text(
            nvidia_smi.table([nvidia_smi.Card(0, [nvidia_smi.Process(7, 500)])])
        )

    text = ddp_buckets("report", tmp_path).stdout

    assert "more notes on other hosts" in text
    assert "The allocator's peak covers the profiled window." in text
