"""Whether the replicas are in sync, as a sentence with what it rests on or what would settle it."""

from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.sync import Parting, Sync, UnknownSync

_SETTLE = "Add `record(model, optimizer)`, which compares the ranks' weights."
_WHY_UNKNOWN: dict[UnknownSync, str] = {
    "no_trace": "That takes a profiler trace, and none of this run could be read.",
    "no_world_size": "The trace does not say how many ranks the job has.",
    "equal_weights": "Some gradients reach no collective, yet the weights are equal. Every rank may get the same data.",
    "hidden_by_zero": (
        "Some gradients reach no all-reduce. `ZeroRedundancyOptimizer` may keep their weights equal, but they then "
        "learn from one rank's data alone. Check `no_sync()` and any comm hook."
    ),
    "unequal_steps": (
        "The ranks have taken different numbers of optimizer steps. If they were profiled in the same steps, one has "
        "skipped an update, and the replicas drift apart."
    ),
    "joined": (
        "Under `join()` the ranks have taken different numbers of steps, so their weights cannot be compared step by "
        "step. `join()` evens out the weights as it ends, but not the optimizer's state. With momentum or Adam the "
        "replicas then drift apart in the next epoch, so give all ranks the same number of batches."
    ),
    "equal_again": (
        "The weights are identical as the window closes, but samples from earlier backward passes differ. That is no "
        "fault if the script perturbs its weights for a pass and restores them. Otherwise the replicas drifted apart, "
        "and a broadcast or a checkpoint made them equal again."
    ),
    "damaged": "The trace is cut short or lacks events, so its gradients cannot be followed.",
    "no_operators": Reason.GPU_ONLY,
    "no_step": (
        "The window has no step of a `torch.optim` optimizer after a `backward()`. Profile a few whole training steps. "
        "An update that the script writes out itself cannot be followed."
    ),
    "in_backward": f"The optimizer steps inside the backward pass, where its gradients cannot be followed. {_SETTLE}",
    "assigned": (
        "The gradients are not accumulated by `backward()`, as when the script assigns those of `torch.autograd.grad`. "
        f"DDP does not reduce such gradients, and a trace cannot follow them. {_SETTLE}"
    ),
    "hidden": f"The trace does not show which gradients the buckets held. {_SETTLE}",
    "split_model": (
        "Some gradients reach no all-reduce, but the ranks also exchange activations, so each may own different "
        "parameters. That is no fault if it is meant, and neither is local SGD that sends weights from rank to rank."
    ),
    "averaged": (
        "Some gradients reach no all-reduce, but the ranks seem to exchange weights, as local SGD and sharded "
        "optimizers do. If those calls carry gradients instead, make them before every optimizer step."
    ),
    "local_sgd": "The job uses local SGD, under which the replicas are meant to differ between its averages.",
    "unnamed_hook": (
        "A comm hook sends nothing in these steps, as local SGD's does between its averages. If nothing averages the "
        "weights, as with `noop_hook`, the replicas drift apart. `ddp-buckets run` records which hook it is."
    ),
    "unexplained": f"Some gradients cannot be tied to a collective, but calls that could hold them follow. {_SETTLE}",
    "unmatched": (
        "The sizes of the calls do not tell which gradients each held, so those cannot be followed. A fused layer that "
        "keeps its own gradients is one possible cause."
    ),
    "no_shapes": "Without tensor shapes the gradients cannot be followed. Profile with `record_shapes=True`.",
    "deferred": (
        "The last backward pass before the optimizer's step is not reduced, so that step does not get its gradients. "
        "Turn gradient synchronisation on for the last micro-batch."
    ),
    "penalty": (
        "A backward pass through no layer is not reduced. That is no fault if it is a penalty on the weights, which is "
        f"equal on all ranks. {_SETTLE}"
    ),
    "trained_input": (
        "An optimizer updates a tensor of the batch's shape, whose gradient reaches no collective. That is no fault if "
        "it is the input, as a latent code or an adversarial example is."
    ),
    "subgroup": (
        "The gradients are reduced within a group of only some ranks, and no call joins the groups. Each may be "
        "training its own model."
    ),
    "unfinished": "The job failed in a backward pass that DDP could not finish, so that step's gradients tell nothing.",
    "ungathered": "Each gradient is summed on one rank only, and no call shares it or the updated weights again.",
    "unawaited": (
        "The optimizer steps while an all-reduce of gradients is still running. Unless the result is meant for a later "
        "step, the replicas drift apart. After `async_op=True`, call `wait()` on each handle before the step."
    ),
    "discarded": (
        "The script seems to all-reduce a copy of its gradients and drop the result, so that the replicas drift apart. "
        f"All-reduce `p.grad` itself, or copy the result back. {_SETTLE}"
    ),
    "unused": f"Some gradients reach no collective, but the trace does not show if the optimizer uses them. {_SETTLE}",
}


def describe_sync(facts: Facts) -> Sync:
    return replace(facts.sync, summary=_summary(facts))


def _summary(facts: Facts) -> str:
    sync = facts.sync
    if sync.reason:
        has_record = any(own.weights for own in facts.evidence.run.ranks.values())
        return _WHY_UNKNOWN[sync.reason].removesuffix(f" {_SETTLE}" if has_record else "")
    if sync.cause:
        return _how_they_drift(facts)
    if (facts.world_size or len(facts.ranks)) == 1:
        return "The job has one process, so there are no replicas to drift apart."
    if facts.parallelism.data == 1:
        return (
            "The ranks hold parts of one model, so there are no replicas to drift apart. Parameters that several "
            "parts share are not compared."
        )
    summary = f"Every gradient of {counted(sync.steps, 'optimizer step')} reached a collective."
    if any(own.audit.by_hand for own in facts.evidence.run.ranks.values()):
        summary = (
            f"Every gradient of {counted(sync.steps, 'optimizer step')} has a collective of its size. Outside DDP's "
            "buckets, a trace cannot confirm that each result is waited for and kept."
        )
    if sync.proven:
        is_split = facts.evidence.split.has_model_axis
        where = "within each data-parallel group" if is_split else f"on all {len(facts.ranks):,} ranks"
        summary = (
            f"The weights are identical {where} after step {facts.steps[-1].number:,}." if facts.steps else summary
        )
    elif sync.checked_step is None:
        summary += " The weights and the optimizers' states were not compared."
    is_covered = sync.proven and facts.steps and (sync.checked_step or 0) <= facts.steps[-1].number
    if sync.checked_step is not None and not is_covered:
        whose = "first DDP wrapper's " if sync.checked_one_wrapper else ""
        summary += f" Samples of the {whose}weights agree up to step {sync.checked_step:,}."
    if sync.ignored:
        summary += f" That leaves out {counted(len(sync.ignored), 'parameter')} that DDP was told to ignore."
    return summary


def _how_they_drift(facts: Facts) -> str:
    sync = facts.sync
    which = counted(sync.parameter_count or 0, "parameter")
    if sync.cause != "weights":
        size = f" ({format_bytes(sync.unsynced_bytes)})" if sync.unsynced_bytes else ""
        verb = "gets" if sync.parameter_count == 1 else "get"
        lead = "The replicas drift apart:"
        if sync.status == "synced":
            lead = "`ZeroRedundancyOptimizer` keeps the weights equal, but"
        return f"{lead} {which}{size} {verb} no synced gradient."
    if sync.parting:
        return f"The replicas have drifted apart. {describe_parting(sync.parting)}"
    weights, also = [own.weights for own in facts.evidence.run.ranks.values() if own.weights], ""
    if len({own.learning_rates for own in weights}) > 1:
        also = ", and so do the learning rates"
    elif len({own.optimizer_steps for own in weights}) > 1:
        also = ", and so do the numbers of optimizer steps"
    return f"The replicas have drifted apart: their weights differ in {which}{also}."


def describe_parting(parting: Parting) -> str:
    weights = f"by step {parting.weights_step:,}"
    if parting.first == "learning_rates":
        when = f"part after step {parting.step - 1:,}" if parting.step else "differ from the first step"
        return f"The learning rates {when}, and the weights follow {weights}."
    if parting.first == "optimizer_state":
        when = f"by step {parting.step:,}" if parting.step else "before the first update"
        return f"The optimizers' states differ {when}, and the weights follow {weights}."
    if parting.last_equal_step is None:
        return f"The weights differ already in step {parting.step:,}."
    return f"The weights part between steps {parting.last_equal_step:,} and {parting.step:,}."
