"""Why an allocation failed, with the figures that show it."""

from ddp_buckets_plugin.advice.memory.processes import name_processes
from ddp_buckets_plugin.model.crash import OomMessage
from ddp_buckets_plugin.model.limits import FULL_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, sentence_case
from ddp_buckets_plugin.questions.memory.out_of_memory import (
    Failure,
    exceeds_the_card,
    needs_the_cache_too,
    unused_bytes_of,
    what_was_in_the_way,
)


def explain_failure(failure: Failure) -> str:
    report, message = failure.report, failure.message
    requested, free = message.requested_bytes, message.free_bytes
    if report.cause == "too_large" and exceeds_the_card(message):
        size = f"{format_bytes(requested or 0)}, more than the whole card" if message.total_bytes else "more than 1 EB"
        return f"It asked for one tensor of {size}. Check the shapes that go into that operator."
    if requested is None or free is None or not report.parts or message.kind != "allocator":
        return _without_figures(message)
    reason = _reason(failure, requested - free)
    if needs_the_cache_too(failure):
        reason += f" It also needs the {format_bytes(unused_bytes_of(message))} that the allocator held in pieces."
    return f"It asked for {format_bytes(requested)} when {format_bytes(free)} was free. {reason}"


def _without_figures(message: OomMessage) -> str:
    size = "" if message.requested_bytes is None else f" It asked for {format_bytes(message.requested_bytes)}."
    if message.kind == "host":
        return f"The machine's own memory ran out, not a GPU's.{size}"
    if message.kind == "driver":
        return (
            "CUDA or a library failed outside PyTorch's allocator, as when a context is made on a full GPU. The "
            "message has no sizes, so the cause is unknown. `nvidia-smi` output from that time would show it."
        )
    if message.allocated_bytes is not None:
        held = f"Its tensors took {format_bytes(message.allocated_bytes)}, but the failed request is not recorded"
        return f"{held}, so the cause is unknown. The job's log would show it."
    return (
        f"{size} PyTorch's error is cut short or lacks the GPU's totals, so the cause is unknown. The whole message, "
        "`nvidia-smi` output from just before the crash, or a trace with `profile_memory=True` of a smaller batch "
        "would show it."
    ).strip()


def _reason(failure: Failure, missing_bytes: int) -> str:
    cause, message = failure.report.cause, failure.message
    tensors, unused = format_bytes(message.allocated_bytes or 0), format_bytes(max(unused_bytes_of(message), 0))
    in_the_way = what_was_in_the_way(message, failure.report.parts)
    others_bytes = in_the_way["other_processes"]
    match cause:
        case "wrong_gpu":
            return "NCCL's lines give this rank another GPU, so it should not allocate here at all."
        case "limit":
            return f"With what it held, that would pass its limit of {format_bytes(message.allowed_bytes or 0)}."
        case "fragmentation":
            return f"The allocator held {unused} unused beside {tensors} of tensors, but in pieces too small for it."
        case "outside_allocator":
            return f"The process held {format_bytes(in_the_way[cause])} outside PyTorch, beside {tensors} of tensors."
        case "other_processes":
            return _others(failure, others_bytes)
        case "too_large":
            rest = (
                f"other processes held {format_bytes(others_bytes)}" if others_bytes else "no other process held much"
            )
            # The cache could serve a part of the request, if it were in one piece.
            lacking_bytes = missing_bytes - max(unused_bytes_of(message), 0) - others_bytes
            verdict = f"needs at least {format_bytes(lacking_bytes)} more than the card has"
            return (
                f"Its tensors took {tensors} of the card's {format_bytes(message.total_bytes or 0)}; {unused} was "
                f"cached and {rest}. The job {verdict if lacking_bytes > 0 else 'fills the card'}."
            )
    if missing_bytes <= 0:
        return "That is enough, so another process had just let go, or the driver refused it."
    return (
        f"Its tensors took {tensors}, and {unused} was cached, so fragmentation is not why. "
        "A snapshot does not show who else is on the card; the job's log does."
    )


def _others(failure: Failure, others_bytes: int) -> str:
    message, rows = failure.message, [row for part in failure.report.parts for row in part.holders]
    own_bytes, total_bytes = message.reserved_bytes or message.allocated_bytes or 0, message.total_bytes or 0
    held, own = format_bytes(others_bytes), f"PyTorch held {format_bytes(own_bytes)} of {format_bytes(total_bytes)}."
    if 2 * sum(row.bytes or 0 for row in rows) < others_bytes:
        return f"{own} Another {held} was in use, most likely by other processes, which this message does not list."
    kind = f" in {counted(len(rows), 'extra context')}" if all(row.extra for row in rows) else ""
    who = sentence_case(name_processes(rows))
    if needs_the_cache_too(failure):
        return f"{own} {who} held {held}{kind}."
    sentence = f"{own} {who} held {held}{kind}; without that, the allocation would have fitted."
    if own_bytes >= FULL_SHARE * total_bytes:
        return f"{sentence} The job nearly fills the card by itself, so a later one may still fail."
    return sentence
