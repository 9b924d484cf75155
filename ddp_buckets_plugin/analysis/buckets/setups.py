"""The collectives that DDP makes besides buckets: building a wrapper, rebuilding its buckets, and each forward."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reduction import Setup, SetupKind
from ddp_buckets_plugin.model.trace import CPU, Phase, Trace


def step_at(trace: Trace, time_us: float) -> int:
    """Return the position of the step that a moment belongs to."""
    return max(bisect_right(trace.steps, time_us, key=lambda step: step.start_us) - 1, 0)


def forward_of_calls(trace: Trace) -> dict[int, Phase]:
    """Map each collective that was made during a DDP forward to the innermost one."""
    launches = [call.launch_us for call in trace.collectives]
    return {
        index: phase
        for phase in trace.phases
        if phase.kind == "ddp_forward"
        for index in range(bisect_left(launches, phase.start_us), bisect_right(launches, phase.end_us))
    }


def find_setups(trace: Trace, forward_of: dict[int, Phase]) -> tuple[Setup, ...]:
    broadcasts: defaultdict[Phase, list[int]] = defaultdict(list)
    for index, phase in sorted(forward_of.items()):
        if trace.collectives[index].operation == "broadcast":
            broadcasts[phase].append(index)
    rebuilds = [
        _setup(trace, "rebuild", calls[:2], start_us=phase.start_us)
        for phase, calls in _rebuilding_forwards(trace, broadcasts).items()
    ]
    return tuple(sorted([*rebuilds, *_constructors(trace, forward_of)], key=lambda setup: setup.start_us))


def setups_repeat(trace: Trace, setups: Sequence[Setup]) -> bool:
    """Several wrappers may each rebuild once, and a static graph does so a step later than the others."""
    built_in = {setup.step for setup in setups if setup.kind == "constructor"}
    rebuilds = {
        (setup.step, trace.collectives[setup.collectives[0]].elements) for setup in setups if setup.kind == "rebuild"
    }
    steps_by_size = Counter(size for _, size in rebuilds)
    return len(built_in) > 1 or len({step for step, _ in rebuilds}) > 2 or max(steps_by_size.values(), default=0) > 1


def rebuilt_sizes(trace: Trace, rebuild: Setup, count: int) -> list[int] | None:
    """Read the new buckets' sizes off the host allocator, which unlike CUDA's does not round them.

    The reducer allocates them one after another, once it has freed the tensors that it broadcast.
    """
    events = trace.allocations
    last_call = trace.collectives[rebuild.collectives[-1]]
    start = int(events.time_us.searchsorted(last_call.launch_us))
    rows = slice(start, start + count + 16)
    sizes = events.size_bytes[rows].tolist()
    if trace.has_kernels or (events.device[rows] != CPU).any():
        return None
    # The second broadcast holds an int32 for each bucket.
    freed = [position for position, size in enumerate(sizes) if size == -4 * count]
    after = [size for size in sizes[freed[-1] :] if size > 0] if freed else []
    return after[:count] if len(after) >= count else None


def _rebuilding_forwards(trace: Trace, broadcasts: dict[Phase, list[int]]) -> dict[Phase, list[int]]:
    if all(trace.collectives[calls[0]].dtype for calls in broadcasts.values()):
        return {
            phase: calls for phase, calls in broadcasts.items() if _is_rebuild([trace.collectives[i] for i in calls])
        }
    # Without sizes, buffers look the same, but they are broadcast in every step.
    totals = {step_at(trace, phase.start_us): 0 for phase in trace.phases if phase.kind == "ddp_forward"}
    for phase, calls in broadcasts.items():
        totals[step_at(trace, phase.start_us)] += len(calls)
    spare = {step: total - min(totals.values()) for step, total in totals.items()}
    found = {}
    for phase, calls in broadcasts.items():
        step = step_at(trace, phase.start_us)
        if len(calls) >= 2 and spare[step] >= 2 and not _follows_evaluation(trace, step):
            found[phase] = calls
            spare[step] -= 2
    return found


def _follows_evaluation(trace: Trace, step: int) -> bool:
    """Whether a step has more forwards than the quietest one, which would explain its extra broadcasts too."""
    counts = Counter(step_at(trace, phase.start_us) for phase in trace.phases if phase.kind == "ddp_forward")
    return counts[step] > min(counts.values())


def _is_rebuild(calls: Sequence[Collective]) -> bool:
    """Rank 0 sends each parameter's position and the bucket count, then each bucket's length."""
    if len(calls) < 2 or not calls[0].dtype == calls[1].dtype == "int32":
        return False
    return (calls[0].elements or 0) > (calls[1].elements or 0) > 0


def _constructors(trace: Trace, forward_of: dict[int, Phase]) -> list[Setup]:
    """A new wrapper gathers the parameter count, then broadcasts the shapes and the values."""
    calls, found = trace.collectives, []
    for index, call in enumerate(calls):
        if call.operation != "all_gather" or (call.elements, call.dtype) != (1, "int64") or index in forward_of:
            continue
        end = index + 1
        while end < len(calls) and calls[end].operation == "broadcast" and end not in forward_of:
            end += 1
        # An object broadcast also starts with an int64, but goes on with bytes.
        if end - index > 2 and calls[index + 1].dtype == "int64" and calls[index + 2].dtype != "uint8":
            found.append(_setup(trace, "constructor", range(index, end), start_us=call.launch_us))
    return found


def _setup(trace: Trace, kind: SetupKind, calls: Sequence[int], *, start_us: float) -> Setup:
    last = trace.collectives[calls[-1]]
    return Setup(
        kind=kind,
        step=step_at(trace, start_us),
        collectives=tuple(calls),
        start_us=start_us,
        end_us=max(last.launch_us, last.end_us or 0.0),
    )
