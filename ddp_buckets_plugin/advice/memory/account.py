"""Put the sentences into the account of memory."""

from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.advice.memory.differences import describe_differences
from ddp_buckets_plugin.advice.memory.out_of_memory import explain_failure
from ddp_buckets_plugin.advice.memory.peak import describe_peak
from ddp_buckets_plugin.advice.memory.processes import attribution_note, listing_notes, since_when, with_holders
from ddp_buckets_plugin.model.crash import Snapshot
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.model.units import counted, format_bytes, name_gpu
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.memory import Gpu, Memory, RankMemory

#: With a capture for each of many hosts, further notes would repeat the same thing.
_MOST_NOTES = 8


def describe_memory(facts: Facts) -> Memory:
    failures = facts.account.failures[: len(facts.memory.out_of_memory)]
    return replace(
        facts.memory,
        summary=describe_differences(facts) if facts.ranks else _describe_gpus(facts.gpus),
        peak_summary=describe_peak(facts),
        out_of_memory=tuple(
            replace(one.report, parts=with_holders(one.report.parts), explanation=explain_failure(one))
            for one in failures
        ),
        notes=_notes(facts),
    )


def describe_rank_memory(memory: RankMemory) -> RankMemory:
    contexts = memory.extra_contexts and tuple(
        replace(one, since=since_when(one.appeared)) if one.appeared else one for one in memory.extra_contexts
    )
    return replace(memory, parts=with_holders(memory.parts), extra_contexts=contexts)


def _describe_gpus(gpus: Sequence[Gpu]) -> str:
    if not gpus:
        return "Nothing says what was on the GPU."
    fullest = max(gpus, key=lambda gpu: gpu.held_bytes)
    capacity = f" of {format_bytes(fullest.total_bytes)}" if fullest.total_bytes else ""
    which = f", the fullest of {counted(len(gpus), 'GPU')}," if len(gpus) > 1 else ""
    return f"{name_gpu(fullest.index, fullest.host)}{which} had {format_bytes(fullest.held_bytes)}{capacity} in use."


def _notes(facts: Facts) -> tuple[str, ...]:
    run, notes = facts.evidence.run, list[str | None]()
    for host in facts.account.hosts:
        notes += [attribution_note(host) if facts.ranks else None, *listing_notes(host)]
    kept = list(dict.fromkeys(filter(None, [*notes, *(capture.note for capture in run.all_of(Capture))])))
    if len(kept) > _MOST_NOTES:
        kept[_MOST_NOTES:] = [f"Not shown: {counted(len(kept) - _MOST_NOTES, 'more note')} on other hosts."]
    shown = {rank.memory.snapshot.file for rank in facts.ranks if rank.memory.snapshot}
    if left_out := [each.file for each in run.all_of(Snapshot) if each.file not in shown]:
        others = f" and {counted(len(left_out) - 1, 'other snapshot')}" if left_out[1:] else ""
        kept.append(
            f"Not shown: {left_out[0]}{others}. A rank shows its fullest snapshot, and only if it has a trace or none "
            "has. A name such as `rank3.pickle` tells the rank."
        )
    return tuple(kept)
