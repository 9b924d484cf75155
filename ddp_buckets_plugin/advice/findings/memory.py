"""Findings about memory: contexts on other GPUs, and gradients that are stored twice."""

from collections import Counter

from msgspec import Struct

from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.advice.frameworks import argument_lines, keeping_gradients_lines
from ddp_buckets_plugin.advice.memory.processes import since_when
from ddp_buckets_plugin.model.units import counted, format_bytes, name_gpu, name_numbers, name_ranks, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.account import peak_saving_bytes
from ddp_buckets_plugin.questions.memory.processes import LARGEST_CONTEXT_BYTES
from ddp_buckets_plugin.schema.findings import Severity
from ddp_buckets_plugin.schema.memory import ContextCause
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.analysis import Analysis

_SET_DEVICE = "Call `torch.cuda.set_device(local_rank)` before any other CUDA call"
#: The likely cause and the fix.
_ADVICE: dict[ContextCause | None, tuple[str, str]] = {
    "checkpoint": (
        "The likely cause is `torch.load`, which puts tensors back on the GPU that they were saved from.",
        'Load with `torch.load(path, map_location="cpu")`; `torch.cuda.set_device` alone does not prevent this.',
    ),
    "empty_cache": ("`empty_cache` acts on the current device, which was not yet the rank's own.", f"{_SET_DEVICE}."),
    "barrier": (
        "A barrier puts a small tensor on the current device, which was not yet the rank's own.",
        f"{_SET_DEVICE}. Passing `device_ids` to `barrier` does not prevent this before torch 2.7.1.",
    ),
    "pinning": (
        "Pinning host memory needs a context, and took one on the current device.",
        f"{_SET_DEVICE}, also in each thread that pins memory.",
    ),
    "memory_query": (
        "Asking CUDA for a GPU's free memory creates a context on it.",
        f"{_SET_DEVICE}, and ask only about that GPU, with `torch.cuda.mem_get_info()`.",
    ),
    "object_collective": (
        "An object collective unpickles CUDA tensors onto the GPU of the rank that sent them.",
        f"Move tensors to the CPU before sending them as objects. {_SET_DEVICE}.",
    ),
    "device_not_set": (
        "The process still has that GPU as its current device, so `torch.cuda.set_device` was likely never called; "
        "`.to(device)` and `device_ids` do not replace it.",
        f"{_SET_DEVICE}.",
    ),
    "before_script": (
        "The likely cause is a module that calls CUDA when it is imported.",
        "Call `torch.cuda.set_device(local_rank)` before that import. Or give each process one GPU through "
        "`CUDA_VISIBLE_DEVICES`, and then use device 0 in place of `local_rank`.",
    ),
    "during_training": (
        "The likely cause is a background thread, such as one that pins or prefetches batches: threads start on GPU 0.",
        "Call `torch.cuda.set_device(local_rank)` at the start of each thread that uses CUDA.",
    ),
    "every_gpu": (
        "Contexts on every GPU point to `all_gather_object` on CUDA tensors, or to code that queries each GPU.",
        f"Move tensors to the CPU before sending them as objects, and query only the rank's own GPU. {_SET_DEVICE}.",
    ),
    "stray_tensor": (
        'Tensors are made there during training, likely by `.cuda()` or `"cuda"` without a number.',
        f'{_SET_DEVICE}, create tensors on the model\'s device, and load checkpoints with `map_location="cpu"`.',
    ),
    None: (
        "The usual cause is a CUDA call made while GPU 0 is still the current device, or `torch.load` without "
        "`map_location`.",
        f'{_SET_DEVICE}, and load checkpoints with `map_location="cpu"`.',
    ),
}
_FIND_THE_LINE = "To find the line, start the job under `ddp-buckets run --watch-startup` once."
_USE_VIEWS = "Pass `gradient_as_bucket_view=True` to `DistributedDataParallel`"


class _Stray(Struct, frozen=True, kw_only=True):
    """One context on another GPU, of a rank or of a process that could not be tied to one."""

    rank: int | None
    pid: int | None
    host: str | None
    gpu: int | None
    size_bytes: int | None
    since: str | None = None
    cause: ContextCause | None = None
    likely_ours: bool = True


@finding(
    "extra-context",
    "memory",
    "info",
    "warning",
    "critical",
    needs=("contexts",),
    since=1,
    page="memory.md#extra-context",
)
def extra_context(analysis: Analysis) -> Advice | None:
    """A process holds memory on a GPU that it does not train on."""
    # One finding covers all contexts, since they nearly always come from one line of code.
    facts = analysis.facts
    strays = _strays(facts)
    if not strays:
        return None
    crowded = max(facts.ranks, key=lambda rank: rank.memory.bytes_of("extra_context"), default=None)
    causes = Counter(stray.cause for stray in strays if stray.cause)
    cause = causes.most_common(1)[0][0] if causes else None
    if cause is None and all((stray.size_bytes or 0) > LARGEST_CONTEXT_BYTES for stray in strays):
        cause = "checkpoint"  # No bare context is as large.
    explanation, fix = _ADVICE[cause]
    since = next((stray.since for stray in strays if stray.cause == cause and stray.since), None)
    sizes = [stray.size_bytes for stray in strays if stray.size_bytes is not None]
    several_hosts = len({rank.host for rank in facts.ranks} | {stray.host for stray in strays}) > 1
    sentences = (
        _what(strays, sizes),
        since,
        explanation,
        _in_samples(analysis, WhatIf(), crowded.memory.bytes_of("extra_context")) if crowded and sizes else None,
        _attribution(strays, facts),
        _buckets(facts),
    )
    return Advice(
        severity=_severity(facts, strays),
        ranks=tuple(sorted({stray.rank for stray in strays if stray.rank is not None})),
        title=f"{_who(strays)} {_amount(strays, sizes)} on {_where(strays, several_hosts)}",
        detail=" ".join(filter(None, sentences)),
        fix=fix if cause else f"{fix} {_FIND_THE_LINE}",
        cost_bytes=sum(sizes) or None,
    )


def _strays(facts: Facts) -> list[_Stray]:
    of_ranks = [
        _Stray(
            rank=r.rank,
            pid=r.pid,
            host=r.host,
            gpu=c.gpu,
            size_bytes=c.bytes,
            since=since_when(c.appeared) if c.appeared else None,
            cause=c.cause,
        )
        for r in facts.ranks
        for c in r.memory.extra_contexts or ()
        if not c.working
    ]
    unattributed = [
        _Stray(rank=c.rank, pid=c.pid, host=c.host, gpu=c.gpu, size_bytes=c.bytes, likely_ours=c.likely_ours)
        for c in facts.memory.unattributed_contexts
    ]
    return [stray for stray in (*of_ranks, *unattributed) if stray.likely_ours] or unattributed


def _severity(facts: Facts, strays: list[_Stray]) -> Severity:
    if not strays[0].likely_ours:
        return "info"
    crowded = (rank.memory.tight and rank.memory.bytes_of("extra_context") for rank in facts.ranks)
    fatal = (failure.cause == "other_processes" and not failure.survived for failure in facts.memory.out_of_memory)
    return "critical" if any(crowded) or any(fatal) else "warning"


def _who(strays: list[_Stray]) -> str:
    ranks = {stray.rank for stray in strays if stray.rank is not None}
    others = {(stray.host, stray.pid) for stray in strays if stray.rank is None}
    names = [sentence_case(name_ranks(ranks))] if ranks else []
    if len(others) == 1 and not ranks:
        names.append(f"Process {strays[0].pid}")
    elif others:
        names.append(f"{len(others):,} {'other ' if ranks else ''}{'processes' if len(others) > 1 else 'process'}")
    return " and ".join(names) + (" holds" if len(ranks) + len(others) == 1 else " hold")


def _amount(strays: list[_Stray], sizes: list[int]) -> str:
    if not sizes:
        return "a CUDA context" if len(strays) == 1 else "CUDA contexts"
    return ("" if len(sizes) == len(strays) else "at least ") + format_bytes(sum(sizes))


def _where(strays: list[_Stray], several_hosts: bool) -> str:
    numbers = {stray.gpu for stray in strays if stray.gpu is not None}
    hosts = {stray.host for stray in strays}
    if any(stray.gpu is None for stray in strays):
        return "another GPU" if len(strays) == 1 else "other GPUs"
    if len(hosts) > 1:
        return f"{name_numbers('GPU', numbers)} of {counted(len(hosts), 'host')}"
    if len(numbers) == 1:
        return name_gpu(strays[0].gpu, strays[0].host if several_hosts else None)
    return name_numbers("GPU", numbers)


def _what(strays: list[_Stray], sizes: list[int]) -> str:
    if len(strays) == 1:
        sentence = "This is a second CUDA context, on a GPU other than the one that the process trains on"
    else:
        sentence = (
            f"These are {len(strays):,} extra CUDA contexts, on GPUs other than those that the processes train on"
        )
    if not sizes:
        return f"{sentence}. The size is not recorded; a context usually takes 300 to 900 MiB."
    if len(strays) == 1:
        return f"{sentence}."
    low, high = format_bytes(min(sizes)), format_bytes(max(sizes))
    return f"{sentence}: {low if low == high else f'{low} to {high}'} each."


def _in_samples(analysis: Analysis, what_if: WhatIf, freed_bytes: int = 0) -> str | None:
    if (largest := analysis.largest_batch()) is None:
        return None
    settings = analysis.scaler.settings(what_if)
    if analysis.scaler.why_no_promise(settings):
        return None
    samples = analysis.fitter.largest_batch(settings, more_bytes=freed_bytes) - largest
    return f"Freeing it makes room for {counted(samples, 'more sample')} on each rank." if samples > 0 else None


def _attribution(strays: list[_Stray], facts: Facts) -> str | None:
    pids = [stray.pid for stray in strays if stray.rank is None and stray.pid is not None]
    if not pids:
        return None
    which = f"Process {pids[0]}" + (f" and {counted(len(set(pids)) - 1, 'other')}" if len(set(pids)) > 1 else "")
    if not strays[0].likely_ours:
        return f"{which} could not be attributed to a rank, and may belong to another job."
    if not facts.traced:
        return (
            f"{which} could not be attributed to a rank; for that, "
            "put a log with `NCCL_DEBUG=INFO` in the run's folder."
        )
    return f"{which} could not be attributed to a rank: a container has other process ids, or a trace is missing."


def _buckets(facts: Facts) -> str | None:
    if not facts.memory.buckets_equal:
        return None
    size_bytes = max(rank.memory.bucket_bytes or 0 for rank in facts.ranks)
    return f"It is not the buckets: they are equal on all ranks, {format_bytes(size_bytes)} each."


@finding(
    "duplicate-gradients",
    "memory",
    "info",
    "warning",
    needs=("ddp", "gradient_memory"),
    since=5,
    page="memory.md#duplicate-gradients",
)
def duplicate_gradients(analysis: Analysis) -> Advice | None:
    """Each gradient is held twice, by itself and in its bucket."""
    facts = analysis.facts
    memory = facts.memory
    if memory.view_saving_bytes is None:
        return None
    duplicate_bytes = facts.account.usages[facts.evidence.reference_rank].tensors.duplicate_bytes
    if not duplicate_bytes:
        return None
    size, saving_bytes = format_bytes(duplicate_bytes), memory.view_saving_bytes
    accumulates = facts.evidence.reference.reduction.accumulates
    tight = [rank.rank for rank in facts.ranks if rank.memory.tight]
    saving = _saving(facts, duplicate_bytes, accumulates)
    detail = f"DDP copies each gradient into a bucket and back, so every rank holds both. {saving}"
    if tight and (samples := _in_samples(analysis, WhatIf(bucket_views=True, keep_gradients=accumulates))):
        detail += f" {samples}"
    if tight:
        detail += f" Memory is tight on {name_ranks(tight)}."
    has_views = facts.evidence.reference.reduction.bucket_views
    lines = argument_lines(facts, {} if has_views else {"gradient_as_bucket_view": "True"}, {})
    if accumulates and facts.framework:
        lines += keeping_gradients_lines(facts)
    if not accumulates:
        fix = f"{_USE_VIEWS}. Code that calls `detach_()` on a gradient has to change."
    elif has_views:
        fix = "Bucket views are on, but save nothing until you also call `zero_grad(set_to_none=False)`."
    else:
        fix = f"{_USE_VIEWS} and call `zero_grad(set_to_none=False)`; the first without the second saves nothing here."
    return Advice(
        severity="warning" if tight and saving_bytes else "info",
        ranks=tuple(rank.rank for rank in facts.ranks),
        title=f"Gradients are stored twice: {size} per rank",
        detail=detail,
        fix=fix,
        code="\n".join(lines) or None,
        cost_bytes=saving_bytes,
    )


def _saving(facts: Facts, duplicate_bytes: int, accumulates: bool) -> str:
    size = format_bytes(duplicate_bytes)
    if accumulates:
        return (
            "Bucket views alone would save nothing: this run accumulates under `no_sync`, and after the default "
            f"`zero_grad` those passes allocate their own gradients. Both changes together save {size}."
        )
    peak_bytes = peak_saving_bytes(facts.account.usages.values())
    if peak_bytes is None:
        return f"Bucket views would save {size} after the backward pass, and at most that at the peak."
    if peak_bytes == 0:
        return f"Bucket views would save {size} after the backward pass, but nothing at the peak, which comes earlier."
    if peak_bytes == duplicate_bytes:
        return f"Bucket views would lower the peak by {size}."
    return f"Bucket views would save {size} after the backward pass, and lower the peak by {format_bytes(peak_bytes)}."
