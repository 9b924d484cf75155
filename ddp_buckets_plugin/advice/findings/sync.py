"""The finding that the replicas drift apart."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.advice.frameworks import rewrapping_code
from ddp_buckets_plugin.advice.layout import parameter_label
from ddp_buckets_plugin.advice.sync import describe_parting
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.units import counted, first_few, format_bytes, listed
from ddp_buckets_plugin.schema.sync import Sync, SyncCause
from ddp_buckets_plugin.whatif.analysis import Analysis

_NAMED = 3
_MENDED_BY_WRAPPING = ("outside_wrapper", "unfrozen", "hooks_lost")
#: The likely cause and the fix.
_ADVICE: dict[SyncCause | None, tuple[str, str]] = {
    "bypass": (
        "DDP only sends the gradients of a forward pass that went through the wrapper, and this one did not: the "
        "script calls `model.module`, a method other than `forward`, or the model from before it was wrapped.",
        "Call the wrapper itself, as `model(inputs)`. If the model is not wrapped yet, wrap it in "
        "`DistributedDataParallel`.",
    ),
    "outside_wrapper": (
        "DDP sends the other gradients, but not these. Either the forward pass bypasses "
        "their wrapper through `.module`, they were frozen or not yet there when the model was wrapped, or they are "
        "in no wrapper.",
        "Put every trained parameter into a wrapper and call that wrapper itself. After unfreezing or adding "
        "parameters, wrap again with `model = DistributedDataParallel(model.module)`.",
    ),
    "unfrozen": (
        "They were frozen, or not yet there, when the model was wrapped, and DDP only reduces what it saw then.",
        "After unfreezing or adding parameters, wrap again with `model = DistributedDataParallel(model.module)`.",
    ),
    "hooks_lost": (
        "DDP's forward pass runs, but it sends no gradients. Moving or casting a model after wrapping it, as `.to()` "
        "and `.float()` do, can cause that. Running every pass under `no_sync()` looks the same.",
        "Move and cast the model before you wrap it, or wrap again afterwards with "
        "`model = DistributedDataParallel(model.module)`. Keep the last pass of each step outside `no_sync()`.",
    ),
    "silent_hook": (
        "DDP fills its buckets, but a comm hook such as `noop_hook` sends nothing.",
        "Remove the call of `register_comm_hook`, or make the hook all-reduce its bucket.",
    ),
    "last_pass": (
        "Some backward passes are sent, but the last one before the optimizer's step is not, so what it adds stays "
        "on its rank. DDP does not send a pass under `no_sync()`, nor a second `backward()` of one forward pass.",
        "Make the last micro-batch the synchronised one: run all the others under `no_sync()`, and the last through "
        "the wrapper outside it. Add up the losses of one forward pass, and call `backward()` once.",
    ),
    "assigned": (
        "No `backward()` accumulates their gradients, so they seem to come from `torch.autograd.grad`. DDP does not "
        "reduce those.",
        "Average each `p.grad` with `torch.distributed.all_reduce` before the optimizer's step.",
    ),
    "missed_by_hand": (
        "The script all-reduces its other gradients by hand, but not these.",
        "Add them to the loop that averages gradients, or let `DistributedDataParallel` do it.",
    ),
    "outside_units": (
        "The other gradients are reduced, but these belong to no unit: they were left out of the sharding on purpose, "
        "as with `ignored_params` or `ignored_states`, or they lie outside the module that is sharded.",
        "Shard them with the rest, or average their gradients with `torch.distributed.all_reduce` before each step.",
    ),
    "weights": (
        "Either the ranks started from different weights, their optimizers differ, or something changes weights or "
        "gradients on only some ranks after the all-reduce.",
        "Initialise or load the weights before wrapping the model, give every rank the same learning rate, and step "
        "on all ranks or on none.",
    ),
}

_PARTED_FIRST = {
    "weights": (
        "They were equal before, so something changed then. Parameters may have been unfrozen or added after the model "
        "was wrapped, a model without a wrapper may have begun to train, or only some ranks skipped an update or "
        "changed their weights.",
        "Wrap every model, and again after unfreezing or adding parameters. Step on all ranks or on none. To see the "
        "cause, move the window to those steps with `ddp-buckets run --skip`.",
    ),
    "learning_rates": (
        "A scheduler such as `ReduceLROnPlateau` does that when it is fed each rank's own loss.",
        "All-reduce the metric before the scheduler sees it, and step the scheduler on all ranks.",
    ),
    "optimizer_state": (
        "DDP copies the weights to all ranks, but not the optimizer's state.",
        "Load the optimizer's state on every rank, and not on rank 0 alone.",
    ),
}


@finding("unsynced-gradients", "buckets", "critical", needs=("audit",), since=11, page="sync.md")
def unsynced_gradients(analysis: Analysis) -> Advice | None:
    """Some gradients reach no collective, or the ranks' weights differ."""
    sync = analysis.facts.sync
    if not sync.cause:
        return None
    cause, fix = _ADVICE[sync.cause]
    parting = sync.parting
    if sync.cause == "weights" and parting and (parting.first != "weights" or parting.last_equal_step):
        cause, fix = _PARTED_FIRST[parting.first]
    outcome = "The ranks train different models, although the loss may still fall."
    if sync.status == "synced":
        outcome = "`ZeroRedundancyOptimizer` keeps the weights equal, but each is updated from its owner's data alone."
    sentences = [outcome, _which(sync), cause]
    if sync.parting:
        sentences.insert(1, describe_parting(sync.parting))
    if sync.cause == "weights" and any(own.audit.by_hand for own in analysis.facts.evidence.run.ranks.values()):
        sentences.append("The script's own all-reduce may also work on a copy, or not be waited for.")
    if sync.proven and sync.cause != "weights":
        sentences.append("The recorder confirms that the ranks' weights differ.")
    if sync.status == "diverging" and sync.cause in ("bypass", "hooks_lost"):
        sentences.append(
            "So far no step has all-reduced or sent the weights, as local SGD would."
            if analysis.facts.history
            else "Local SGD looks the same between its averages. If the script averages its weights, profile a step "
            "that does so, or use `ddp-buckets run`, which watches all steps."
        )
    return Advice(
        severity="critical",
        ranks=sync.ranks,
        title=_title(sync),
        detail=" ".join(filter(None, sentences)),
        fix=fix,
        code=rewrapping_code(analysis.facts) if analysis.facts.uses_ddp and sync.cause in _MENDED_BY_WRAPPING else None,
        view="history" if sync.cause == "weights" and sync.parting else None,
    )


def _title(sync: Sync) -> str:
    if sync.parting and not sync.parameter_count:
        return (
            f"The ranks drift apart after step {max(sync.parting.step - 1, 0):,}"
            if sync.parting.first != "weights"
            else f"The ranks have drifted apart by step {sync.parting.step:,}"
        )
    size_bytes = total_if_known(parameter.bytes for parameter in sync.parameters)
    which = counted(sync.parameter_count or 0, "parameter") + (f" ({format_bytes(size_bytes)})" if size_bytes else "")
    return f"The ranks drift apart in {which}" if sync.status == "diverging" else f"Only one rank's data trains {which}"


def _which(sync: Sync) -> str:
    if not sync.parameters:
        would_show = not sync.parting and sync.cause != "assigned"
        return "To see which parameters they are, profile with `record_shapes=True`." if would_show else ""
    largest = sorted(sync.parameters, key=lambda parameter: -(parameter.bytes or 0))
    return f"This affects {listed(first_few(list(map(parameter_label, largest)), _NAMED))}."
