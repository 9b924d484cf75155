"""Findings about running out of memory: that it happened, or that growth or fragmentation will bring it about."""

from collections.abc import Iterator
from typing import NamedTuple

from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.advice.memory.out_of_memory import explain_failure
from ddp_buckets_plugin.advice.memory.peak import describe_dominant
from ddp_buckets_plugin.advice.plans.crash import crash_table, describe_savings, describe_state
from ddp_buckets_plugin.model.crash import Snapshot
from ddp_buckets_plugin.model.limits import MOST
from ddp_buckets_plugin.model.units import counted, format_bytes, name_gpu, name_numbers, name_ranks, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.out_of_memory import needs_the_cache_too, would_fill_the_room
from ddp_buckets_plugin.questions.memory.processes import LARGEST_CONTEXT_BYTES
from ddp_buckets_plugin.schema.memory import BlockGroup, OutOfMemory, OutOfMemoryCause
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.analysis import Analysis
from ddp_buckets_plugin.whatif.crash import Crash
from ddp_buckets_plugin.whatif.memory.room import allocator_options

_EXPANDABLE = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before the job starts, so that the allocator can join its "
    "free pieces. Before torch 2.1, and on Windows, set it to `max_split_size_mb:128` instead."
)
_SMALLER_BATCH = (
    "Lower the batch on each rank and accumulate gradients, or recompute activations with `torch.utils.checkpoint`."
)
_SMALLER_SAMPLES = (
    "The model's state is the smaller part, so sharding would free little. Check the size of the samples, such as "
    "the longest sequence, and cut them or recompute activations with `torch.utils.checkpoint`."
)
_UNUSUAL_STEP = (
    "Look for what was different there. If a sample was longer, lower the batch or cut the samples. If the job was "
    "evaluating, do that under `torch.no_grad()` with a smaller batch, and move what it collects to the CPU."
)
_FIND_THE_BATCH = "Record a smaller batch with `ddp-buckets run`, and the Plan view gives the largest that fits."
#: The end of the title, and the fix.
_BY_CAUSE: dict[OutOfMemoryCause, tuple[str, str]] = {
    "other_processes": (
        "other processes hold the room",
        "See whose they are with `nvidia-smi`, and have them stopped or choose a free GPU with `CUDA_VISIBLE_DEVICES`.",
    ),
    "fragmentation": ("the free memory is in pieces", _EXPANDABLE),
    "too_large": ("the job needs more than the card has", f"{_SMALLER_BATCH} {_FIND_THE_BATCH}"),
    "outside_allocator": (
        "another library in the process holds the room",
        "Look for TensorFlow, JAX, CuPy or DALI in the process, and turn off its preallocation of GPU memory.",
    ),
    "limit": (
        "the job reached its own limit",
        "Raise the share given to `torch.cuda.set_per_process_memory_fraction`.",
    ),
    "wrong_gpu": (
        "the GPU is another rank's",
        'Call `torch.cuda.set_device(local_rank)` first, and load checkpoints with `map_location="cpu"`.',
    ),
    "host": (
        "",
        "Ask the scheduler for more memory, or use fewer `DataLoader` workers: every rank starts its own.",
    ),
    "unknown": (
        "the cause is unknown",
        "Keep the whole log in the run's folder. `ddp-buckets run` also saves the allocator's own figures, where it is "
        "PyTorch's allocator that fails.",
    ),
}
#: With fewer steps left than this, the job will not see out an ordinary run.
_FEW_STEPS = 1000


class _Remedy(NamedTuple):
    #: The end of the title.
    reason: str
    fix: str
    #: What the model's state takes, where a snapshot is all that there is.
    state: str | None = None
    code: str | None = None


@finding("out-of-memory", "memory", "warning", "critical", needs=("log",), since=11, page="memory.md#out-of-memory")
def out_of_memory(analysis: Analysis) -> Advice | None:
    """An allocation failed, by the job's log or an allocator snapshot."""
    facts = analysis.facts
    if not facts.memory.out_of_memory:
        return None
    first, ranks = facts.memory.out_of_memory[0], facts.memory.out_of_memory_ranks
    remedy = _remedy(analysis, first)
    if needs_the_cache_too(facts.account.failures[0]):
        remedy = remedy._replace(fix=f"{remedy.fix} {_EXPANDABLE}")
    where = (
        "host memory"
        if first.cause == "host"
        else "memory" + ("" if first.gpu is None or len(ranks) > 1 else f" on {name_gpu(first.gpu)}")
    )
    gpus = [one.gpu for one in facts.memory.out_of_memory[1:] if one.rank is None and one.gpu is not None]
    sentences = (
        f"Rank {first.rank} stands for them all." if len(ranks) > 1 and first.rank is not None else None,
        explain_failure(facts.account.failures[0]),
        remedy.state,
        *_lines_at_fault(facts, first),
        f"It also happened on {name_numbers('GPU', gpus)}." if gpus else None,
        f"The figures are from `{first.file}`"
        + ("; the job seems to have gone on, or to have been started again." if first.survived else "."),
    )
    who = sentence_case(name_ranks(ranks)) if first.rank is not None else "The job"
    return Advice(
        severity="warning" if first.survived else "critical",
        ranks=ranks,
        title=f"{who} ran out of {where}" + (f": {remedy.reason}" if remedy.reason else ""),
        detail=" ".join(filter(None, sentences)),
        fix=remedy.fix,
        code=remedy.code,
    )


def _remedy(analysis: Analysis, failure: OutOfMemory) -> _Remedy:
    facts, usual = analysis.facts, _Remedy(*_BY_CAUSE[failure.cause])
    if failure.cause == "other_processes":
        return _against_others(failure, usual)
    if failure.cause in ("too_large", "fragmentation") and (growth := facts.memory.growth):
        return _Remedy(
            f"the job's memory grows by {format_bytes(growth.bytes_per_step)} a step",
            "A smaller batch would only delay this. Stop the growth, as the finding `memory-growth` says.",
        )
    if failure.cause == "fragmentation" and would_fill_the_room(facts.account.failures[0].message):
        return _against_a_full_card(analysis, usual)
    return _against_the_size(analysis) if failure.cause == "too_large" else usual


def _against_a_full_card(analysis: Analysis, usual: _Remedy) -> _Remedy:
    """Joining the pieces serves the request that failed, but the rest of the step may need more."""
    crash, smaller = Crash.of(analysis.facts), _against_the_size(analysis)
    if crash and crash.is_starting:
        reason = "the tensors nearly fill the card, and the rest is in pieces"
        return smaller._replace(reason=reason, fix=f"{smaller.fix} {usual.fix} That alone may not be enough.")
    doubt = "The tensors nearly fill the card, so that may not be enough. If it is not:"
    return usual._replace(fix=f"{usual.fix} {doubt} {smaller.fix}", state=smaller.state)


def _against_the_size(analysis: Analysis) -> _Remedy:
    facts, usual = analysis.facts, _Remedy(*_BY_CAUSE["too_large"])
    if facts.outgrew_its_trace:
        peak_bytes = facts.highest_peak and facts.highest_peak.memory.peak_allocated_bytes
        earlier = f"The traced steps peaked at {format_bytes(peak_bytes)}." if peak_bytes else None
        return _Remedy("a later step needed more than the traced ones", _UNUSUAL_STEP, earlier)
    if largest := analysis.largest_batch():
        return usual._replace(fix=f"{_SMALLER_BATCH} Steps like the traced ones fit up to a batch of {largest:,}.")
    if facts.traced or (crash := Crash.of(facts)) is None:
        return usual
    fits = crash.could_fit_a_sample(crash.current)
    if not fits and crash.spare_bytes(crash.current) > crash.state_bytes(crash.current):
        return _Remedy("even one sample needs more than the card has", _SMALLER_SAMPLES, describe_state(crash))
    table = crash_table(crash, WhatIf())
    return _Remedy(
        usual.reason if fits else "the model's state leaves no room for a batch",
        f"{table.summary if table else usual.fix} {describe_savings(crash)}".strip(),
        describe_state(crash),
        table.options[0].code if table and table.options else None,
    )


def _against_others(failure: OutOfMemory, usual: _Remedy) -> _Remedy:
    sizes = {part.category: part.bytes for part in failure.parts}
    ranks = [row.bytes or 0 for part in failure.parts for row in part.holders if row.extra]
    if sum(ranks) > sizes.get("other_processes", 0) and min(ranks) > LARGEST_CONTEXT_BYTES:
        return _Remedy(
            "the other ranks' tensors hold the room",
            'They hold more than a context, as after `torch.load`. Load checkpoints with `map_location="cpu"`.',
        )
    if sum(ranks) > sizes.get("other_processes", 0):
        return _Remedy(
            "the other ranks' contexts hold the room",
            "Remove the extra contexts: call `torch.cuda.set_device(local_rank)` before any other CUDA call, and "
            'load checkpoints with `map_location="cpu"`.',
        )
    is_small = sizes.get("tensors", 0) < (1 - MOST) * (failure.capacity_bytes or 0)
    return usual._replace(fix=f"A smaller batch will not help. {usual.fix}") if is_small else usual


def _lines_at_fault(facts: Facts, failure: OutOfMemory) -> Iterator[str]:
    snapshots = (one for one in facts.evidence.run.all_of(Snapshot) if one.rank == failure.rank and one.out_of_memory)
    if line := next((one.failed_at for one in snapshots), None):
        yield f"The request came from `{line}`."
    memory = next((rank.memory for rank in facts.ranks if rank.rank == failure.rank), None)
    # Blocks from after the first steps have no line, and may well be the most.
    groups = memory.snapshot.lines if memory and memory.snapshot else ()
    held = next((group for group in groups if group.line or group.category != "parameters"), None)
    if memory and held and held.line:
        yield f"By its snapshot, `{held.line}` held the most: {format_bytes(held.bytes)}."
        if memory.at_peak and (dominant := describe_dominant(memory.at_peak)):
            yield dominant


@finding("fragmentation", "memory", "warning", needs=("allocator",), since=2, page="memory.md#fragmentation")
def fragmentation(analysis: Analysis) -> Advice | None:
    """A request did not fit, though the allocator held enough unused memory."""
    memory = analysis.facts.memory
    if failures := [failure for failure in memory.out_of_memory if failure.fragmented]:
        unused_bytes = sum(part.bytes for part in failures[0].parts if part.category == "cache")
        ranks = tuple(sorted(failure.rank for failure in failures if failure.rank is not None))
        detail = (
            f"A request for {format_bytes(failures[0].requested_bytes or 0)} failed, as no free piece was so large."
        )
    elif memory.fragmentation:
        unused_bytes, ranks = memory.fragmentation.unused_bytes, memory.fragmentation.ranks
        detail = (
            f"No free piece fitted a request, so the allocator gave its cache back to the driver and tried again, "
            f"{counted(memory.fragmentation.times, 'time')}. That stalls the GPU, and the next try may fail."
        )
    else:
        return None
    options = allocator_options(analysis.facts.evidence.reference.trace.record) if analysis.facts.traced else None
    is_expanding = options and options.expandable_segments
    return Advice(
        severity="warning",
        ranks=ranks,
        title=f"{format_bytes(unused_bytes)} is reserved in pieces too small to use",
        detail=f"{detail} Tensors whose sizes change from step to step are the usual cause.",
        fix=f"`expandable_segments` is on already. {_SMALLER_BATCH}" if is_expanding else _EXPANDABLE,
        cost_bytes=unused_bytes,
    )


@finding("memory-growth", "memory", "warning", "critical", needs=("growth",), since=2, page="memory.md#memory-growth")
def memory_growth(analysis: Analysis) -> Advice | None:
    """Every step leaves memory behind."""
    growth = analysis.facts.memory.growth
    if growth is None:
        return None
    left, on_gpu = growth.steps_left, analysis.facts.communication.on_gpu or growth.first_step is not None
    sentences = (
        f"Over {growth.steps:,} steps, rank {growth.rank} kept blocks from each one and never freed them.",
        None if growth.first_step is None else f"That began at about step {growth.first_step:,}.",
        _maker(growth.source),
        None if left is None else f"At this rate its GPU is full in {counted(left, 'step')}.",
    )
    return Advice(
        severity="critical" if left is not None and left < _FEW_STEPS else "warning",
        ranks=growth.ranks,
        title=(f"{'GPU memory' if on_gpu else 'Memory'} grows by {format_bytes(growth.bytes_per_step)} a step"),
        detail=" ".join(filter(None, sentences)),
        fix=(
            "Find the list, dictionary or running sum that keeps these tensors. Keep `tensor.item()` instead, or "
            "`tensor.detach().cpu()` if the tensor is on a GPU, and clear what is collected once it is used."
        ),
        cost_bytes=growth.bytes_per_step,
    )


def _maker(source: BlockGroup | None) -> str | None:
    if source is None:
        return None
    maker = f", made by `{source.operator}`" if source.operator else ""
    module = f" in `{source.module}`" if source.module else ""
    hint = "" if source.module else " `with_stack=True` would name the module, if one makes them."
    return f"Most of it is blocks of {format_bytes(source.bytes / source.count)}{maker}{module}.{hint}"
