import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.review.gates import memory_gate, throughput_gate, trigger_gate
from ddp_buckets_plugin.schema.buckets import Bucket, Buckets
from ddp_buckets_plugin.schema.communication import Communication
from tests.support.run_reports import finding, memory, run_report

TRUNCATED = (Problem("truncated", "rank1.json", "rank1.json ends early."),)
CORRUPT = (Problem("corrupt", "rank1.json.gz", "rank1.json.gz is damaged gzip data."),)


def with_memory(*args, **overrides):
    return run_report(rank={"memory": memory(*args, **overrides)})


@pytest.mark.parametrize(
    ("trigger", "status"),
    [("straggler", "fail"), ("redundant-sync", "pass"), ("info", "fail"), ("warning", "fail"), ("critical", "pass")],
)
def test_a_severity_covers_those_above_it_and_an_id_only_itself(trigger, status):
    assert trigger_gate(run_report(findings=(finding("straggler"),)), trigger).status == status


def test_a_problem_can_be_a_gate():
    assert trigger_gate(run_report(problems=TRUNCATED), "truncated").status == "fail"
    assert trigger_gate(run_report(problems=TRUNCATED), "no-shapes").status == "pass"


@pytest.mark.parametrize(
    ("trigger", "run", "advice"),
    [
        ("extra-context", run_report(), "recorder"),
        ("straggler", run_report(world_size=8), "2 of 8 ranks"),
        ("straggler", run_report(communication=Communication()), "matched"),
        ("straggler", run_report(steps_ms=(100, 101)), "2 steady steps"),
        ("low-bandwidth", run_report(), "--link-gbit"),
        ("oversized-parameter", run_report(buckets=[Bucket(bytes=8, dtype=None, parameters=())]), "record_shapes"),
        ("layout-mismatch", replace(run_report(strategy="none"), buckets=Buckets()), "no DistributedDataP"),
        ("repeated-rebuild", run_report(steps_ms=(100,)), "one step"),
        ("redundant-sync", run_report(problems=TRUNCATED), "rank1.json"),
        ("critical", run_report(problems=TRUNCATED), "rank1.json"),
        ("critical", run_report(problems=CORRUPT), "rank1.json.gz"),
        ("critical", run_report(world_size=8), "--allow-missing-ranks"),
    ],
)
def test_a_gate_without_its_evidence_does_not_pass(trigger, run, advice):
    result = trigger_gate(run, trigger)

    assert result.status == "undecided"
    assert advice in result.reasons[0]


def test_contexts_known_to_be_none_pass():
    assert trigger_gate(with_memory(extra_contexts=()), "extra-context").status == "pass"


def test_a_severity_gate_names_the_findings_that_could_not_have_shown():
    result = trigger_gate(run_report(), "warning")

    assert result.status == "pass"
    assert result.reasons[1].startswith("The evidence could not show `unsynced-gradients`, ")
    assert all(f"`{id}`" in result.reasons[1] for id in ("out-of-memory", "extra-context", "low-bandwidth"))
    assert "`straggler`" not in result.reasons[1]


def test_missing_ranks_can_be_allowed_but_not_for_a_gate_that_needs_them():
    run = run_report(world_size=8)

    allowed = throughput_gate(run, run, 5, allow_missing_ranks=True)

    assert allowed.status == "pass"
    assert "2 of 8 ranks" in allowed.reasons[-1]
    assert trigger_gate(run, "straggler", allow_missing_ranks=True).status == "undecided"
    assert throughput_gate(run, replace(run, problems=TRUNCATED), 5, allow_missing_ranks=True).status == "undecided"


@pytest.mark.parametrize("gate", [throughput_gate, memory_gate])
@pytest.mark.parametrize("flaw", [{"problems": TRUNCATED}, {"world_size": 4}, {"steps": (), "ranks": ()}])
def test_a_flaw_on_either_side_leaves_a_regression_undecided(gate, flaw):
    whole, flawed = run_report(), run_report(**flaw)

    assert [gate(*sides, 10).status for sides in ((whole, whole), (whole, flawed), (flawed, whole))] == [
        "pass",
        "undecided",
        "undecided",
    ]


@pytest.mark.parametrize(
    ("base", "run", "status"),
    [
        (with_memory(100), with_memory(106), "fail"),
        (with_memory(100), with_memory(105), "pass"),
        (with_memory(100, scope="gpu"), with_memory(100, scope="gpu", total_bytes=600 * MIB), "fail"),
        (with_memory(100), with_memory(100, scope="gpu", total_bytes=600 * MIB), "undecided"),
        (with_memory(100), with_memory(200, scope="gpu"), "fail"),
        (with_memory(100), with_memory(30, scope="tensors", peak_allocated_bytes=None), "undecided"),
        (*[with_memory(30, scope="tensors", peak_allocated_bytes=None)] * 2, "undecided"),
        (*[with_memory(30, scope="tensors")] * 2, "pass"),
    ],
)
def test_memory_is_judged_only_like_with_like(base, run, status):
    assert memory_gate(base, run, 5).status == status


def test_the_fullest_rank_decides():
    run = run_report()
    run = replace(run, ranks=(run.ranks[0], replace(run.ranks[1], memory=memory(150))))

    assert memory_gate(run_report(), run, 5).reasons[0].startswith("Allocator memory: 100 MiB to 150 MiB (+50.0%)")


@pytest.mark.parametrize(
    ("steps_ms", "status", "words"),
    [
        ((108, 109, 107), "pass", "-7.4%"),
        ((113, 114, 112), "fail", "-11.5%"),
        ((100, 130, 115), "undecided", "steps on each side would settle it"),
        ((92, 122, 107), "pass", "Noise could hide"),
    ],
)
def test_a_drop_in_throughput_passes_only_within_the_limit(steps_ms, status, words):
    result = throughput_gate(run_report(), run_report(steps_ms=steps_ms), 10)

    assert (result.status, words in " ".join(result.reasons)) == (status, True)


def test_a_gate_on_a_finding_fails_on_the_one_that_took_its_place():
    run = run_report(findings=(finding("uneven-load"),))

    assert trigger_gate(run, "straggler").status == "fail"


@pytest.mark.parametrize("problems", [(), (Problem("no-shapes", None, "The traces have no shapes."),)])
def test_a_gate_without_samples_asks_for_shapes_only_if_they_are_missing(problems):
    base, run = (run_report(settings={"accumulation": count}, problems=problems) for count in ("1", "2"))
    base, run = (replace(one, steps=tuple(replace(s, samples=None) for s in one.steps)) for one in (base, run))

    result = throughput_gate(base, run, 10)

    assert (result.status, "record_shapes" in result.reasons[0]) == ("undecided", bool(problems))
