"""The four answers, on reports built in code and on jobs whose figures follow by arithmetic."""

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.report.answers import answer_all
from ddp_buckets_plugin.schema.changes import Change
from ddp_buckets_plugin.schema.memory import AtPeak, Memory, MemoryGrowth, MemoryPart, PeakPart
from tests.support.logdirs import only_report
from tests.support.nccl_traces import Job, write_run
from tests.support.run_reports import finding, memory, run_report

PEAK = AtPeak(step=1, phase="backward", bytes=60 * MIB, parts=(PeakPart("activations", 60 * MIB),))
COMPRESS = Change(action="Compress the gradients", gain_us=4000)


def answer_to(question, report):
    return next(answer for answer in answer_all(report, None) if answer.question == question)


def test_the_use_of_a_whole_gpu_is_explained_by_parts_that_add_up_to_it():
    sizes_mib = {"parameters": 10, "activations": 50, "extra_context": 30, "cache": 10}
    parts = tuple(
        MemoryPart(category=name, bytes=mib * MIB, source="derived", note="") for name, mib in sizes_mib.items()
    )

    answer = answer_to("memory", run_report(rank={"memory": memory(100, scope="gpu", parts=parts, at_peak=PEAK)}))

    assert answer.title == "100 MiB in use on the GPU"
    assert answer.detail == "Tensors take 60 MiB, then come extra contexts (30 MiB) and cache (10 MiB)."


@pytest.mark.parametrize(
    ("findings", "mark", "opening"),
    [((finding("memory-growth"),), "warning", "It grows by 3 MiB a step."), ((), "plain", "Largest: activations")],
)
def test_growth_shows_in_the_answer_on_memory_if_it_is_a_finding(findings, mark, opening):
    growth = MemoryGrowth(rank=0, ranks=(0,), bytes_per_step=3 * MIB, steps=3, source=None, steps_left=None)
    report = run_report(rank={"memory": memory(at_peak=PEAK)}, memory=Memory(growth=growth), findings=findings)

    answer = answer_to("memory", report)

    assert (answer.mark, answer.detail[: len(opening)]) == (mark, opening)


def test_a_fault_is_answered_with_an_action_and_the_first_sentence_of_its_fix():
    fault = finding("unsynced-gradients", "critical", fix="Call `model. Forward` on v2.1 only. Then wait.")

    answer = answer_to("change", run_report(findings=(fault,)))

    assert (answer.title, answer.detail) == ("Bring the replicas back in sync", "Call `model. Forward` on v2.1 only.")


@pytest.mark.parametrize(
    ("findings", "detail"),
    [
        ((), "This is optional, and would gain about 4.0 ms a step (4%)."),
        ((finding("x", change=COMPRESS, fix="Register a hook. Or not."),), "Register a hook."),
        (
            (finding("x", change=COMPRESS, fix="Compress the gradients now."),),
            "That would gain about 4.0 ms a step (4%).",
        ),
    ],
)
def test_a_change_says_whether_it_is_needed_and_does_not_repeat_its_title(findings, detail):
    report = run_report(changes=(COMPRESS,), findings=findings)
    report = replace(report, summary=replace(report.summary, mean_step_us=100_000))

    assert answer_to("change", report).detail == detail


def test_with_ranks_missing_no_time_is_put_down_to_transfer_alone(tmp_path):
    paths = write_run(tmp_path, Job(world_size=8))
    assert "exposed transfer" in only_report(tmp_path).answers[1].detail

    paths[-1].unlink()
    assert "transfer or waiting" in only_report(tmp_path).answers[1].detail
