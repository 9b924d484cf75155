"""Findings that only the whole job shows."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.model.units import first_few, format_bytes, format_time, listed, name_ranks, sentence_case
from ddp_buckets_plugin.schema.history import HISTORY_PARTS
from ddp_buckets_plugin.whatif.analysis import Analysis

_PAGE = "history.md#findings"
_NAMED = 3
#: These make the job learn something else than was meant, which comes before any cost.
WRONG_TRAINING = ("same-data", "unsynced-buffers", "local-clipping", "repeated-epoch")
_SLOWER_IN = {
    "host": "Look for work between steps that grows, such as a list that is logged or summed again in each step.",
    "input": "Look at the storage, and at a dataset or a cache that grows.",
    "forward": "Look for a tensor or a list in the model that grows, and at the GPUs' clocks and temperatures.",
    "backward": (
        "Look for a tensor that outlives its step with its graph, such as a running mean or a hidden state. Update it "
        "under `torch.no_grad()`, or `detach()` it. Parameters that were unfrozen also lengthen the backward pass."
    ),
    "transfer": "Look for other traffic on the link, and for parameters that were unfrozen.",
    "optimizer": "Look for parameters that were unfrozen, and for work on the gradients that grows.",
    "waiting": "Look at the spread over ranks in the History view.",
}


@finding("same-data", "history", "warning", needs=("history",), since=6, page=_PAGE)
def same_data(analysis: Analysis) -> Advice | None:
    """Replicas train on the same batches, so all but one of them add nothing."""
    history = analysis.facts.history
    if not (history and (found := history.same_data)):
        return None
    who = "all ranks" if len(found.ranks) == history.rank_count else name_ranks(found.ranks)
    outcome = "Their gradients are then equal, so the job learns no more in a step than one of them would alone."
    if analysis.facts.buckets.wrappers > 1:
        outcome = (
            "Only the input of the first DDP wrapper is checked. If that is a generator's noise, the replicas share a "
            "seed and make the same samples, even if their real data differ."
        )
    return Advice(
        severity="warning",
        ranks=found.ranks,
        title=f"{sentence_case(who)} train on the same batches",
        detail=(
            f"From step {found.first_step:,} on, each batch that was checked is the same on several replicas. {outcome}"
        ),
        fix=(
            "Give the DataLoader a `DistributedSampler`, made after `init_process_group` and with the global rank. If "
            "batches are drawn at random, seed each rank differently once the model is built."
        ),
        code=code_for(analysis.facts, "sharing_data"),
    )


@finding("repeated-epoch", "history", "warning", needs=("history",), since=6, page=_PAGE)
def repeated_epoch(analysis: Analysis) -> Advice | None:
    """A sampler that should shuffle gives each epoch the order of the first."""
    history = analysis.facts.history
    if not (history and (found := history.repeated_epoch)):
        return None
    return Advice(
        severity="warning",
        ranks=found.ranks,
        title="Every epoch repeats the batches of the first",
        detail=(
            f"The epoch that began in step {found.first_step:,} drew the same samples in the same order as the one "
            "before. The sampler shuffles by its seed and its epoch, and neither changed."
        ),
        fix="Call the sampler's `set_epoch` before each epoch.",
        code=code_for(analysis.facts, "epoch", "# Before each pass over the loader:\nsampler.set_epoch(epoch)"),
    )


@finding("unsynced-buffers", "history", "warning", needs=("history",), since=11, page=_PAGE)
def unsynced_buffers(analysis: Analysis) -> Advice | None:
    """Each rank updates a buffer in its own way, other than BatchNorm's statistics."""
    history = analysis.facts.history
    if not (history and (found := history.unsynced_buffers)):
        return None
    names = first_few([f"`{name.replace('`', '')}`" for name in found.names], _NAMED, "more buffer")
    title, outcome = (
        f"The ranks drift apart in {listed(names)}",
        "DDP does not broadcast buffers here, so the ranks train different models.",
    )
    if history.broadcasts_buffers:
        title = f"Rank 0's update of {listed(names)} overwrites the others'"
        outcome = (
            "DDP broadcasts rank 0's buffers before each forward pass, so they learn from that rank's batches alone."
        )
    return Advice(
        severity="warning",
        ranks=found.ranks,
        title=title,
        detail=f"From step {found.first_step:,} on, each step leaves other values there on each rank. {outcome}",
        fix="Sum the update over all ranks with `torch.distributed.all_reduce`, and only then apply it to the buffer.",
    )


@finding("local-clipping", "history", "warning", needs=("history",), since=6, page=_PAGE)
def local_clipping(analysis: Analysis) -> Advice | None:
    """Under FSDP, each rank clips the gradients by the norm of its own shard."""
    facts = analysis.facts
    if not (facts.history and (found := facts.history.local_clipping)):
        return None
    owner = "model" if facts.framework in (None, "accelerate", "transformers") else "self.trainer.model"
    return Advice(
        severity="warning",
        ranks=found.ranks,
        title="Each rank clips by the norm of its own shard",
        detail=(
            f"From step {found.first_step:,} on, `torch.nn.utils.clip_grad_norm_` returns another norm on each rank, "
            "since it sees only that rank's shard. The shards are scaled differently, which turns the gradient."
        ),
        fix="Call the FSDP wrapper's own `clip_grad_norm_`, which sums over the ranks.",
        code=f"# In place of torch.nn.utils.clip_grad_norm_:\n{owner}.clip_grad_norm_(max_norm)",
    )


@finding("slowing-down", "history", "warning", needs=("history", "long_history"), since=6, page=_PAGE)
def slowing_down(analysis: Analysis) -> Advice | None:
    """The same work takes much longer at the end of the job than at its start."""
    history = analysis.facts.history
    if not (history and (found := history.slowdown)):
        return None
    article = "" if found.part in ("input", "waiting", "transfer") else "the "
    where = "between steps" if found.part == "host" else f"in {article}{HISTORY_PARTS[found.part]}"
    return Advice(
        severity="warning",
        title=f"The step slows from {format_time(found.from_us)} to {format_time(found.to_us)}, {where}",
        detail=(
            f"That shows from about step {found.first_step:,} on, and lasts to step {history.last_step:,}. Neither "
            "larger inputs nor a single rank explain it."
        ),
        fix=f"{_SLOWER_IN[found.part]} To see what grew, compare two windows of `ddp-buckets run --every N`.",
        cost_us_per_step=found.to_us - found.from_us,
    )


@finding("host-memory-growth", "history", "warning", needs=("history",), since=6, page=_PAGE)
def host_memory_growth(analysis: Analysis) -> Advice | None:
    """A rank's process grows with every step, and gives nothing back."""
    facts = analysis.facts
    if not (facts.history and (found := facts.history.host_growth)):
        return None
    tensors = facts.memory.growth
    if not facts.history.on_gpu and tensors and 2 * tensors.bytes_per_step > found.bytes_per_step:
        return None  # These are the tensors that `memory-growth` names.
    return Advice(
        severity="warning",
        ranks=tuple(sorted(found.ranks)),
        title=f"Host memory grows by {format_bytes(found.bytes_per_step)} a step",
        detail=(
            f"That began at about step {found.first_step:,}, and by step {facts.history.last_step:,} rank "
            f"{found.ranks[0]} holds {format_bytes(found.latest_bytes)}. When the host is full, the kernel kills a "
            "rank without a traceback."
        ),
        fix=(
            "Find the list, metric or cache that keeps something of each batch. Keep running sums instead, or clear "
            "it once it is used."
        ),
        cost_bytes=found.bytes_per_step,
    )
