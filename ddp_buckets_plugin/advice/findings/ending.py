"""Findings about how the job ended."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.ending import explain_ending
from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.schema.ending import Ending
from ddp_buckets_plugin.whatif.analysis import Analysis


@finding("hang", "overview", "warning", "critical", needs=("ending",), since=6, page="hangs.md#hangs")
def hang(analysis: Analysis) -> Advice | None:
    """Ranks waited until a timeout or a signal ended the job. It is a warning while the job still runs."""
    ending = analysis.facts.ending
    return _advice(ending) if ending.cause and ending.status != "crashed" else None


@finding("crash", "overview", "critical", needs=("ending",), since=6, page="hangs.md#crashes")
def crash(analysis: Analysis) -> Advice | None:
    """A rank raised an error, was killed or left early."""
    ending = analysis.facts.ending
    if ending.status != "crashed":
        return None
    if ending.cause == "out_of_memory" and analysis.facts.memory.out_of_memory:
        return replace(_advice(ending), fix="The Memory view says what filled the memory, and what to change.")
    return _advice(ending)


def _advice(ending: Ending) -> Advice:
    words = explain_ending(ending)
    return Advice(
        severity="critical" if ending.has_failed else "warning",
        ranks=ending.ranks,
        title=words.title,
        detail=words.detail,
        fix=words.fix,
        code=words.code,
    )
