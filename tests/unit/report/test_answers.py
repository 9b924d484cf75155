"""The four answers, on reports built in code and on jobs whose figures follow by arithmetic."""

import pytest

from ddp_buckets_plugin.advice.answers import answer_all, choose_lead
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.schema.memory import MemoryGrowth, MemoryPart
from tests.support.logdirs import only_report
from tests.support.nccl_traces import Job, write_run
from tests.support.run_reports import finding, memory, run_report
from tests.support.synthetic_runs import analysis_with, evidence_of

COMPRESS = Change(action="Compress the gradients", gain_us=4000)


def answer_to(question, findings=(), changes=(), rank_memory=None, **others):
    """Of a job whose steps take 100 ms."""
    ranks = run_report(rank={"memory": rank_memory or memory()}).ranks
    facts = analysis_with(evidence_of(Job()), ranks=ranks, pace={"step_us": 1e5, "mean_step_us": 1e5}, **others).facts
    answers = answer_all(facts, findings, choose_lead(facts, findings, changes), changes)
    return next(answer for answer in answers if answer.question == question)


def test_the_use_of_a_whole_gpu_is_explained_by_its_largest_parts():
    sizes_mib = {"parameters": 10, "activations": 50, "extra_context": 30, "cache": 10}
    parts = tuple(
        MemoryPart(category=name, bytes=mib * MIB, source="derived", note="") for name, mib in sizes_mib.items()
    )

    answer = answer_to("memory", rank_memory=memory(100, scope="gpu", parts=parts))

    assert answer.title == "100 MiB in use on the GPU"
    assert answer.detail == "Largest: activations (50 MiB), extra contexts (30 MiB) and parameters (10 MiB)."


def test_growth_shows_in_the_answer_on_memory():
    growth = MemoryGrowth(rank=0, ranks=(0,), bytes_per_step=3 * MIB, steps=3, source=None, steps_left=None)

    answer = answer_to("memory", memory={"growth": growth})

    assert (answer.mark, answer.detail.partition(".")[0]) == ("warning", "It grows by 3 MiB a step")


def test_a_fault_is_answered_with_an_action_and_its_fix():
    answer = answer_to("change", [finding("unsynced-gradients", "critical", fix="Call the wrapper.")])

    assert (answer.title, answer.detail) == ("Bring the replicas back in sync", "Call the wrapper.")


@pytest.mark.parametrize(
    ("findings", "opening"), [((), "This is optional, and would"), ((finding("x", change=COMPRESS),), "That would")]
)
def test_a_change_says_whether_it_is_needed(findings, opening):
    assert answer_to("change", findings, [COMPRESS]).detail == f"{opening} gain about 4.0 ms a step (4%)."


def test_with_ranks_missing_no_time_is_put_down_to_transfer_alone(tmp_path):
    paths = write_run(tmp_path, Job(world_size=8))
    assert "exposed transfer" in only_report(tmp_path).answers[1].detail

    paths[-1].write_bytes(paths[-1].read_bytes()[:-200])
    assert "transfer or waiting" in only_report(tmp_path).answers[1].detail

    paths[-1].unlink()
    assert "transfer or waiting" in only_report(tmp_path).answers[1].detail
