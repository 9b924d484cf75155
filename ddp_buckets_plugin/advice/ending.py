"""How the job ended, in words: the fault, who waits for it, and the fix."""

import signal
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.advice.ending_fixes import CODE, fix_for
from ddp_buckets_plugin.model.units import (
    counted,
    first_few,
    format_bytes,
    listed,
    name_numbers,
    name_ranks,
    sentence_case,
)
from ddp_buckets_plugin.questions.ending.faults import KILLED
from ddp_buckets_plugin.schema.ending import Ending, ShownCall

_MOST_NAMED = 12
_MOST_NAMED_IN_A_BUCKET = 3
#: The rest of the title, after the ranks at fault.
_DEEDS = {
    "nccl_memory": "left NCCL no room beside PyTorch's cache",
    "same_gpu": "used the same GPU as another rank",
    "worker_died": "lost a DataLoader worker",
    "out_of_memory": "ran out of memory",
    "batch_fewer": "had a batch fewer than the others",
    "batch_more": "had a batch more than the others",
    "skipped_backward": "skipped a backward pass",
    "lone_forward": "alone called the DDP wrapper, which broadcasts buffers",
    "behind": "never finished a call that the others did",
}
_HOST_MEMORY = " That signal most often comes from the kernel, when host memory runs out."
_STILL_CLEANING_UP = " The rank was still cleaning up after it, so it may never have been printed."
_OPENINGS = {
    "running": "The job is waiting",
    "unknown": "The job was waiting when its dumps were taken",
    "finished": "The job finished out of step",
}
_NO_MORE = "The run's files tell no more than that."
_AWAITED = "the call in which the others wait"
_DOINGS = {"input": " loading a batch", "checkpoint": " saving or loading a checkpoint"}
_CALLERS = {"fsdp": "FSDP's ", "state_dict": "the state dict's "}
_OWN_CALLS = {
    "buffers": "DDP's broadcast of the buffers",
    "constructor": "DDP's constructor",
    "forward": "DDP's own exchange in the forward pass",
}


class Words(Struct, frozen=True):
    title: str
    detail: str
    fix: str
    code: str | None


def describe_ending(ending: Ending) -> Ending:
    """Add the summary, and the labels of the picture."""

    def labelled(call: ShownCall) -> ShownCall:
        return replace(call, label=_label(call))

    groups = tuple(
        replace(
            group,
            before=tuple(map(labelled, group.before)),
            call=group.call and labelled(group.call),
            after=tuple(map(labelled, group.after)),
        )
        for group in ending.groups
    )
    return replace(ending, summary=_summary(ending), groups=groups)


def explain_ending(ending: Ending) -> Words:
    """For an ending that has a cause."""
    step = "" if ending.step is None else f" in step {ending.step:,}"
    opening = "The job likely hung" if ending.is_presumed else _OPENINGS.get(ending.status, f"The job {ending.status}")
    sentences = (_fault(ending), _waiting(ending), _bucket(ending), _silence(ending), _aftermath(ending))
    # A skipped pass may show only many steps later.
    is_earlier = ending.cause == "skipped_backward"
    title = f"{opening}: {_cause(ending)}{step}" if is_earlier else f"{opening}{step}: {_cause(ending)}"
    return Words(title, " ".join(filter(None, sentences)) or _NO_MORE, fix_for(ending), CODE.get(ending.cause or ""))


def _summary(ending: Ending) -> str:
    steps = "" if ending.step is None else f" after {counted(ending.step, 'step')}"
    if ending.cause:
        return f"{explain_ending(ending).title}."
    return {
        "finished": f"The job finished{steps}.",
        "running": "The job is still running.",
        "stopped": f"The job was stopped{steps} by {_signal(ending.exit_status) or 'a signal'} from outside.",
    }.get(ending.status, "The run's files do not tell how the job ended.")


def _signal(status: int | None) -> str | None:
    if status is None or status >= 0:
        return None
    return next((one.name for one in signal.Signals if one == -status), f"signal {-status}")


def _be(ending: Ending, ranks: Sequence[int]) -> str:
    forms = ("is", "are") if ending.status == "running" else ("was", "were")
    return forms[len(ranks) > 1]


def _at(line: str | None) -> str:
    return f" at `{line}`" if line else ""


def _cause(ending: Ending) -> str:
    who, cause, is_one = name_ranks(ending.ranks) if ending.ranks else "a rank", ending.cause, len(ending.ranks) < 2
    was = "was" if is_one else "were"
    is_running = ending.status == "running"
    never = "never" if ending.has_failed else f"{'had' if not is_running else 'has' if is_one else 'have'} not yet"
    if cause in _DEEDS:
        return f"{who} {_DEEDS[cause]}"
    if cause in ("exception", "nccl", "cuda"):
        error = f"`{ending.phrase or ending.error}`" if ending.phrase or ending.error else "an error"
        return f"{who} {'hit' if ending.phrase else 'raised'} {error}{_at(ending.line)}"
    if cause == "stuck":
        doing = _DOINGS.get(ending.via or "", "")
        is_stuck = f"{_be(ending, ending.ranks)} {'stuck' if ending.has_failed else 'still busy'}"
        return (
            f"{who} {is_stuck}{doing}{_at(ending.line)}" if ending.line or doing else f"{who} {never} made {_AWAITED}"
        )
    how = f"with status {ending.exit_status}" if ending.exit_status else "before the others"
    on = f" on {who}" if ending.ranks else ""
    count = len(ending.parameters or ending.parameter_indices)
    return {
        "unused": f"{counted(count, 'parameter') if count else 'some parameters'} got no gradient{on}",
        "ready_twice": "a parameter's gradient was ready twice in one backward pass",
        "model_differs": f"{who} built another model" if ending.ranks else "the ranks built different models",
        "killed": f"{who} {was} killed" + (f" by {name}" if (name := _signal(ending.exit_status)) else ""),
        "exited": f"{who} exited {how}",
        "silent": f"{who} never made the call, and gave no sign of life",
        "calls_differ": f"{who} made another call than the others" if ending.ranks else "the ranks' calls differ",
        "first_collective": "its first collective never completed",
        "link": "all ranks made the same call, and it " + ("has not completed" if is_running else f"{never} completed"),
        "timeout": "ranks wait in a collective" if is_running else _unexplained_wait(ending),
    }.get(cause or "", _unexplained(ending))


def _unexplained_wait(ending: Ending) -> str:
    if ending.via == "rendezvous":
        return "not all ranks joined the process group"
    return "a collective timed out" if ending.evidence != ("dumps",) else "a collective never completed"


def _unexplained(ending: Ending) -> str:
    if name := _signal(ending.exit_status):
        return f"it was killed by {name}"
    return f"it ended with status {ending.exit_status}" if ending.exit_status else "no rank's own error is known"


def _fault(ending: Ending) -> str | None:
    cause, inside = ending.cause, f", inside `{ending.inside}`" if ending.inside else ""
    place = f"at `{ending.line}`, in `{ending.function}`{inside}" if ending.line else None
    if ending.status == "finished":
        who = sentence_case(name_ranks(ending.call_ranks))
        return (
            f"{who} made more collectives than the others. NCCL let that pass, so later calls may have got wrong data."
        )
    if ending.call and cause != "behind":
        return (
            f"{sentence_case(name_ranks(ending.call_ranks))} {_be(ending, ending.call_ranks)} in {_call(ending.call)}."
        )
    if cause in ("unused", "ready_twice", "model_differs"):
        noticed = "DDP raised its error" if ending.error else "The forward pass is"
        return _parameters(ending) + (f" {noticed} {place}." if place else "")
    if cause == "stuck":
        return (
            f"Instead of making the call, {name_ranks(ending.ranks)} {_be(ending, ending.ranks)} {place}."
            if place
            else None
        )
    if ending.error and cause != "timeout":
        asked = f" NCCL asked for {format_bytes(ending.requested_bytes)}." if ending.requested_bytes else ""
        busy = _STILL_CLEANING_UP if ending.in_clean_up else ""
        return f"The first error was `{ending.error}`{f' {place}' if place else ''}.{asked}{busy}"
    if cause == "skipped_backward" and ending.exit_status is None:
        return "Its next call met the others' gradients, and the job was aborted because their sizes differ."
    why_killed = _HOST_MEMORY if ending.exit_status == KILLED else ""
    return {
        "behind": f"The call is {_call(ending.call)}." if ending.call else None,
        "killed": "It left no traceback." + why_killed,
        "exited": f"It called `sys.exit` {place}." if place else "It left no traceback.",
        "out_of_memory": "An allocation failed, and the job ended there.",
        "calls_differ": "The job was aborted because one rank sent more data than another expected.",
        "batch_fewer": "Its script came to its end while the others still trained.",
        "skipped_backward": "Its script came to its end while the others still trained.",
        "unknown": "No rank is known to have raised an error." + why_killed,
    }.get(cause or "")


def _names(names: Sequence[str], most: int) -> str:
    return listed(first_few([f"`{name}`" for name in names], most))


def _parameters(ending: Ending) -> str:
    which = _names(ending.parameters, _MOST_NAMED)
    if ending.cause == "model_differs":
        counts = listed([f"{count:,}" for count in ending.parameter_counts])
        sizes = f"The models have {counts} parameters." if len(ending.parameter_counts) > 1 else "Their shapes differ."
        return sizes + (f" They differ in {which}." if which else "")
    if not which and ending.parameter_indices:
        which = f"{name_numbers('number', ending.parameter_indices)} among the parameters that require a gradient"
    if ending.cause == "unused":
        lead = f"No gradient reached {which}" if which else "Some parameters got no gradient"
        return f"{lead}, so DDP could not reduce their bucket."
    return f"The gradient of {which or 'a parameter'} arrived again after DDP had taken it."


def _label(call: ShownCall) -> str:
    if call.bucket is not None:
        return f"bucket {call.bucket}"
    if call.via == "buffers":
        return "buffers"
    return "gradients" if call.via == "backward" and call.operation == "all_reduce" else call.operation or "DDP's call"


def _call(call: ShownCall) -> str:
    size = "" if call.elements is None else f" of {counted(call.elements, 'element')}"
    if call.bucket is not None:
        what = f"the all-reduce of bucket {call.bucket}"
    elif call.via in _OWN_CALLS:
        what = _OWN_CALLS[call.via]
    elif call.via == "backward" and call.operation == "all_reduce":
        what = f"the backward pass's all-reduce{size}"
    elif call.operation is None:
        what = "a call of DDP's own" if call.line or call.via else "a collective"
    else:
        what = f"{_CALLERS.get(call.via or '', '')}`{call.operation}`{size}"
    group = f" in group `{call.group}`" if call.group else ""
    inside = f", inside `{call.inside}`" if call.inside else ""
    return f"{what}{group}{_at(call.line)}{inside}"


def _waiting(ending: Ending) -> str | None:
    if not (call := ending.waiting_call):
        return None
    is_running, is_one = ending.status == "running", len(ending.waiting) < 2
    verb = ("waits" if is_one else "wait") if is_running else "waited"
    who = sentence_case(name_ranks(ending.waiting)) if ending.waiting else "A rank"
    number = f" (collective {call.number:,})" if call.number else ""
    return f"{who} {verb} in {_call(call)}{number}."


def _bucket(ending: Ending) -> str | None:
    if not (bucket := ending.bucket):
        return None
    size = f" ({format_bytes(bucket.bytes)})" if bucket.bytes else ""
    holds = _names(bucket.parameters, _MOST_NAMED_IN_A_BUCKET)
    if ending.waiting_call and ending.waiting_call.bucket is None:
        return f"Behind it waits bucket {bucket.index}{size}" + (f", with {holds}." if holds else ".")
    return f"Bucket {bucket.index}{size} holds {holds}." if holds else None


def _silence(ending: Ending) -> str | None:
    if ending.cause == "link" and ending.evidence == ("log",):
        return "That is every rank in the log. One on a host whose log is missing may never have made the call."
    if not ending.silent:
        return None
    who = sentence_case(name_ranks(ending.silent))
    if "dumps" in ending.evidence:
        return f"{who} left no dump that could be read."
    if "launcher" in ending.evidence:
        return f"Nothing was heard of {name_ranks(ending.silent)}, which another host's launcher may have started."
    return f"{who} logged no such error, so look there first. A rank can also be ended before it prints anything."


def _aftermath(ending: Ending) -> str | None:
    sentences = []
    if ending.followers:
        sentences.append(f"Beyond these, {counted(ending.followers, 'rank')} only waited or failed in turn.")
    if ending.status == "running":
        long = f" for {_duration(ending.quiet_s)}" if ending.quiet_s else ""
        sentences.append(f"No step has ended{long}. This goes away if the steps resume.")
    elif ending.status == "unknown":
        sentences.append("No timeout had passed, so it may have gone on, as after a slow evaluation or checkpoint.")
    elif ending.is_presumed:
        sentences.append(
            "Torch dumps at a timeout, but these files' times do not show one, as after a copy without `cp -p`. If you "
            "took the dumps yourself, the job may have gone on."
        )
    elif ending.timeout_s:
        sentences.append(f"The timeout of {_duration(ending.timeout_s)} ended the wait.")
    return " ".join(sentences) or None


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
