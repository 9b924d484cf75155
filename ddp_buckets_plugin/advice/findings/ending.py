"""Findings about how the job ended."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.ending import explain_ending
from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.advice.frameworks import argument_code
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.whatif.analysis import Analysis


@finding("hang", "overview", "warning", "critical", needs=("ending",), since=9, page="hangs.md#hangs")
def hang(analysis: Analysis) -> Advice | None:
    """Ranks waited until a timeout or a signal ended the job. An open wait, or a stray call, is only a warning."""
    ending = analysis.facts.ending
    return _advice(analysis.facts) if ending.cause and ending.status != "crashed" else None


@finding("crash", "overview", "critical", needs=("ending",), since=6, page="hangs.md#crashes")
def crash(analysis: Analysis) -> Advice | None:
    """A rank raised an error, was killed or left early."""
    ending = analysis.facts.ending
    if ending.status != "crashed":
        return None
    if ending.cause == "out_of_memory" and analysis.facts.memory.out_of_memory:
        return replace(_advice(analysis.facts), fix="The Memory view says what filled the memory, and what to change.")
    return _advice(analysis.facts)


def _advice(facts: Facts) -> Advice:
    ending = facts.ending
    words = explain_ending(ending)
    code = code_for(facts, "skipping", words.code) if ending.cause == "skipped_backward" else words.code
    return Advice(
        severity="critical" if ending.has_failed else "warning",
        ranks=ending.ranks,
        title=words.title,
        detail=words.detail,
        fix=words.fix,
        code=argument_code(facts, find_unused_parameters="True") if ending.cause == "unused" else code,
    )
