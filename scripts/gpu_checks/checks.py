"""The claims. Each returns what it saw, or raises. The truth is the job's own, from torch and NVML."""

import math
import pickle
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_time
from gpu_checks.runs import FailedError, Jobs, NotCheckedError, Run, ask, report_on, torchrun

#: Three steps keep the traces small enough for fixtures. The default window then ends with the job.
_LAUNCH, _WINDOW = "--steps 3", range(20, 23)
#: For jobs with a planted fault: the first steps after DDP's own waits.
_SHORT_LAUNCH, _SHORT_STEPS = "--skip 12 --steps 3", 15
_LOADER_DELAY_MS = 100
#: The promised batch is too cautious below this share of one that runs.
_LEAST_BATCH_SHARE = 0.92
Pair = Callable[[Jobs, bool], Run]


def _expect(what: str, got: object, true: object) -> None:
    if got != true:
        raise FailedError(f"{what}: got {got}, expected {true}")


def _expect_near(what: str, got: float | None, true: float, share: float, show: Callable[[float], str]) -> str:
    seen = f"{what}: {'unknown' if got is None else show(got)} against {show(true)}"
    if got is None or abs(got - true) > share * true:
        raise FailedError(f"{seen}, which is not within {share:.0%}")
    return seen


def _finding(report: Any, name: str) -> Any:
    found = {finding["id"]: finding for finding in report["findings"]}
    if name not in found:
        raise FailedError(f"no finding {name}, only {sorted(found)}")
    return found[name]


def _cause_us(run: Run, cause: str) -> float:
    step = run.report["ranks"][0]["typical_step"]
    total_us = sum(each["us"] for each in step["causes"])
    _expect_near("the causes' sum", total_us, step["duration_us"], 0.01, format_time)
    return float(sum(each["us"] for each in step["causes"] if each["cause"] == cause))


def _under_torchrun(jobs: Jobs, recorded: bool = True) -> Run:
    """NCCL refuses two ranks on one GPU."""
    name, launch = ("torchrun", _LAUNCH) if recorded else ("torchrun-plain", None)
    return jobs.train(name, launch, torchrun=True, ranks=jobs.machine.gpus, steps=_WINDOW.stop).succeeded()


def _spawned(jobs: Jobs, recorded: bool = True) -> Run:
    """Two ranks on gloo, which can share a GPU. It copies every gradient to the host, so the network is shallow."""
    name, launch = ("spawn", _LAUNCH) if recorded else ("spawn-plain", None)
    return jobs.train(name, launch, spawn=True, ranks=2, backend="gloo", depth=2, steps=_WINDOW.stop).succeeded()


def _with_true_values(jobs: Jobs, recorded: bool = True) -> Run:
    """The spawned job, on the CPU if the GPUs compute nothing."""
    if not jobs.machine.is_simulated:
        return _spawned(jobs, recorded)
    name, launch = ("cpu", _LAUNCH) if recorded else ("cpu-plain", None)
    small = {"gpu": False, "width": 128, "depth": 2, "batch": 8}
    return jobs.train(name, launch, None, spawn=True, ranks=2, backend="gloo", steps=_WINDOW.stop, **small).succeeded()


def _graphed(jobs: Jobs, recorded: bool = True) -> Run:
    name, launch = ("graph", _LAUNCH) if recorded else ("graph-plain", None)
    return jobs.train(name, launch, graph=True, backend="gloo", batch=256, steps=30).succeeded()


def _watched(jobs: Jobs) -> Run:
    """It starts with no GPU in sight and chooses its own, makes a context on GPU 0, and has a slow DataLoader."""
    return jobs.train(
        "watched",
        f"{_SHORT_LAUNCH} --watch-startup",
        {"CUDA_VISIBLE_DEVICES": ""},
        torchrun=jobs.machine.gpus > 1,
        ranks=jobs.machine.gpus,
        choose_gpus=jobs.machine.visible,
        plant_context=True,
        loader_delay_ms=_LOADER_DELAY_MS,
        batch=max(jobs.batch // 8, 8),
        steps=_SHORT_STEPS,
    ).succeeded()


def _overfull(jobs: Jobs, from_step: int) -> Run:
    # Each layer keeps three tensors of this size for the backward pass, which makes three times the card.
    batch = jobs.machine.gpu_bytes // (jobs.depth * jobs.width * 4)
    run = jobs.train(f"oom-in-step-{from_step}", _LAUNCH, huge_batch=batch, huge_from=from_step, steps=from_step + 1)
    _expect("the job's status, and whether it ran out", (run.status, "CUDA out of memory" in run.output), (1, True))
    return run


def _size_in_message(run: Run, words: str) -> float:
    """Only torch's message has the figures of the moment: tensors are freed as the error unwinds."""
    number, unit = re.findall(rf"{words} ([\d.]+) ([MG])iB", run.output)[0]
    return float(number) * (MIB if unit == "M" else 1024 * MIB)


def one_trace_for_each_rank(jobs: Jobs, start: Pair) -> str:
    run = start(jobs, True)
    _expect("the records' pids", [record["pid"] for record in run.records], [truth["pid"] for truth in run.truths])
    _expect("problems", [problem["message"] for problem in run.report["problems"]], [])
    _expect("the verdict is printed", run.report["verdict"] in run.output, True)
    # What NVML withholds has a row of its own.
    _expect("failures", [gap for each in run.records for gap in each["gaps"] if gap.startswith("Could not")], [])
    return f"{counted(len(run.traces), 'rank')} on {run.report['backend']}"


def buckets(jobs: Jobs, start: Pair) -> str:
    run = start(jobs, True)
    true = run.truths[0]["buckets"]
    for kind in ("observed", "predicted"):
        got = [[each["bytes"], [one["name"] for one in each["parameters"]]] for each in run.report["buckets"][kind]]
        _expect(f"the {kind} sizes", [size for size, _ in got], [size for size, _ in true])
        _expect(f"the {kind} parameters", got, true)
    return f"{counted(len(true), 'bucket')}, to the byte and the name"


def same_weights(jobs: Jobs, start: Pair) -> str:
    plain, recorded = start(jobs, False), start(jobs, True)
    for key in ("writes_to_weights", "random_state", "weights"):
        _expect(key, [truth[key] for truth in recorded.truths], [truth[key] for truth in plain.truths])
    truth = plain.truths[0]
    if jobs.machine.is_simulated and truth["device"] != "cpu":
        return f"{truth['writes_to_weights']:,} writes and the same random state; their values need a real GPU"
    return f"SHA-256 {truth['weights'][:12]} with and without, on {truth['device']}"


def tensor_sizes(jobs: Jobs, start: Pair) -> str:
    run = start(jobs, True)
    for rank, truth in zip(run.report["ranks"], run.truths, strict=True):
        _expect(f"rank {rank['rank']}", {key: rank["memory"][key] for key in truth["sizes"]}, truth["sizes"])
    return f"{format_bytes(sum(run.truths[0]['sizes'].values()))}, to the byte"


def peak(jobs: Jobs, start: Pair) -> str:
    run = start(jobs, True)
    seen = [
        _expect_near("peak", rank["memory"]["peak_allocated_bytes"], truth["peak_allocated_bytes"], 0.01, format_bytes)
        for rank, truth in zip(run.report["ranks"], run.truths, strict=True)
    ]
    return seen[0]


def replicas_in_sync(jobs: Jobs) -> str:
    run = _with_true_values(jobs)
    _expect("distinct weights", len({truth["weights"] for truth in run.truths}), 1)
    _expect("status and proof", (run.report["sync"]["status"], run.report["sync"]["proven"]), ("synced", True))
    return f"{len(run.records[0]['trained'])} fingerprints agree, on {run.truths[0]['device']}"


def parts_of_the_peak(jobs: Jobs) -> str:
    run = _under_torchrun(jobs)
    parts = run.report["ranks"][0]["memory"]["at_peak"]["parts"]
    _expect("the largest part", max(parts, key=lambda part: part["bytes"])["category"], "activations")
    true_bytes = run.truths[0]["peak_allocated_bytes"]
    return _expect_near("their sum", sum(part["bytes"] for part in parts), true_bytes, 0.01, format_bytes)


def process_size(jobs: Jobs) -> str:
    run = _under_torchrun(jobs)
    if run.truths[0]["nvml_bytes"] is None:
        raise NotCheckedError("NVML gives no size for the process on this machine")
    sizes = [each["bytes"] for gpu in run.report["gpus"] for each in gpu["processes"] or () if each["rank"] == 0]
    _expect("processes put down to rank 0", len(sizes), 1)
    return _expect_near("rank 0", sizes[0], run.truths[0]["nvml_bytes"], 0.05, format_bytes)


def no_alarm(jobs: Jobs) -> str:
    report = _under_torchrun(jobs).report
    contexts = [rank["memory"]["extra_contexts"] for rank in report["ranks"]]
    _expect("extra contexts", contexts, [[]] * len(contexts))
    alarms = {"extra-context", "input-bound", "host-sync", "out-of-memory", "memory-growth", "unsynced-gradients"}
    _expect("false alarms", sorted(alarms & {finding["id"] for finding in report["findings"]}), [])
    return "no extra context, and none of the planted faults"


def steady_window(jobs: Jobs) -> str:
    run = _under_torchrun(jobs)
    _expect("steps", [step["number"] for step in run.report["steps"]], list(_WINDOW))
    _expect("the trace has kernels", any(event.get("cat") == "kernel" for event in run.events), True)
    _expect("waits for an event", sum(event.get("name") == "cudaEventSynchronize" for event in run.events), 0)
    return f"steps {_WINDOW[0]} to {_WINDOW[-1]}, without the waits of DDP's logging"


def unprofiled_time(jobs: Jobs) -> str:
    true_us = _under_torchrun(jobs, recorded=False).truths[0]["step_us"]
    return _expect_near("a step", _under_torchrun(jobs).records[0]["unprofiled_step_us"], true_us, 0.1, format_time)


def history_clock(jobs: Jobs) -> str:
    true_us, history = (
        _under_torchrun(jobs, recorded=False).truths[0]["step_us"],
        _under_torchrun(jobs).report["history"],
    )
    _expect("the GPU's clock is used", history and history["on_gpu"], True)
    return _expect_near("a step", history["mean_step_us"], true_us, 0.1, format_time)


def stuck_rank(jobs: Jobs) -> str:
    # After a timeout, NCCL's watchdog waits four times this long for the other ranks' dumps.
    variables = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "750"}
    run = jobs.train("stuck", "--skip 99", variables, torchrun=True, ranks=2, depth=2, batch=8, steps=20, stuck_in=12)
    ending, truth = run.ending, run.truths[0]
    got = ending["status"], ending["ranks"], ending["step"], ending["line"]
    _expect("the ending", got, ("hung", [truth["rank"]], truth["step"], f"job.py:{truth['line']}"))
    _expect("it is told while the job waits", "The job is waiting" in run.output, True)
    return str(ending["summary"])


def context_line(jobs: Jobs) -> str:
    run = _watched(jobs)
    context = next(gpu["context"] for gpu in run.records[-1]["gpus"] if gpu["ordinal"] == 0)
    _expect("the line", Path(context["location"] or "").name, f"job.py:{run.truths[-1]['context_line']}")
    return f"job.py:{run.truths[-1]['context_line']}, in {context['call']}"


def extra_context(jobs: Jobs) -> str:
    jobs.need_two_gpus()
    report = _watched(jobs).report
    contexts = [[each["gpu"] for each in rank["memory"]["extra_contexts"]] for rank in report["ranks"]]
    _expect("each rank's extra contexts", contexts, [[], [report["ranks"][0]["gpu"]]])
    return str(_finding(report, "extra-context")["title"])


def workers_unwatched(jobs: Jobs) -> str:
    _expect("who is traced", _watched(jobs).truths[0]["traced"], {"rank": True, "worker": False})
    return "the rank has a profile function, and its worker none"


def script_chooses_gpus(jobs: Jobs) -> str:
    _expect("GPUs in sight", _watched(jobs).truths[0]["visible_gpus"], jobs.machine.gpus)
    return f"from none to {jobs.machine.gpus}"


def slow_loader(jobs: Jobs) -> str:
    run = _watched(jobs)
    input_us, waits_us = _cause_us(run, "input"), run.truths[0]["loader_waits_us"][-3:]
    # A GPU works off its queue during the start of the wait.
    if not 0.5 * min(waits_us) <= input_us <= run.report["ranks"][0]["typical_step"]["duration_us"]:
        raise FailedError(f"{format_time(input_us)} is put down to input, of a wait of {format_time(min(waits_us))}")
    return str(_finding(run.report, "input-bound")["title"])


def planted_item(jobs: Jobs) -> str:
    run = jobs.train(
        "item", _SHORT_LAUNCH, read_back=True, depth=4, batch=2 * jobs.batch, steps=_SHORT_STEPS
    ).succeeded()
    waits_us = [event["dur"] for event in run.events if event.get("name") == "cudaStreamSynchronize"]
    if not 0 < (cost_us := _cause_us(run, "host_sync")) <= max(waits_us):
        raise FailedError(f"{format_time(cost_us)} is put down to a wait of at most {format_time(max(waits_us))}")
    return str(_finding(run.report, "host-sync")["title"])


def graph_window(jobs: Jobs) -> str:
    run = _graphed(jobs)
    _expect("steps", [step["number"] for step in run.report["steps"]], list(_WINDOW))
    launches = sum(str(event.get("name")).startswith("cudaGraphLaunch") for event in run.events)
    _expect("replays in the trace", launches, len(_WINDOW))
    return f"{launches} replays in {len(_WINDOW)} steps"


def all_threads(jobs: Jobs) -> str:
    run = jobs.train("all-threads", _LAUNCH, own_profiler=True, steps=3).succeeded()
    _expect("batch sizes in the records", [record["batch_size"] for record in run.records], [jobs.batch])
    return "the script's own trace has the record"


def snapshot(jobs: Jobs, from_step: int) -> str:
    run = _overfull(jobs, from_step)
    segments = pickle.loads((run.logdir / "oom-rank0.pickle").read_bytes())["segments"]
    blocks = [block for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated"]
    true_bytes = _size_in_message(run, "Of the allocated memory")
    lined = (block for block in blocks if any("job.py" in frame["filename"] for frame in block.get("frames", ())))
    lined_bytes = sum(block["size"] for block in lined)
    # After the first ten steps no lines are noted, and only older blocks have them.
    _expect("the weights have lines", lined_bytes >= jobs.depth * jobs.width**2 * 4, True)
    _expect("the activations have lines", lined_bytes > true_bytes / 2, from_step < 10)
    return _expect_near("its blocks", sum(block["size"] for block in blocks), true_bytes, 0.01, format_bytes)


def failure_from(jobs: Jobs, file: str, cause: str) -> str:
    run = _overfull(jobs, 0)
    with tempfile.TemporaryDirectory() as alone:
        shutil.copy(run.folder / file, alone)
        report = report_on(Path(alone))
    title = _finding(report, "out-of-memory")["title"]
    failure = report["memory"]["out_of_memory"][0]
    _expect("the cause", failure["cause"], cause)
    requested_bytes = _size_in_message(run, "Tried to allocate")
    _expect_near("the request", failure["requested_bytes"], requested_bytes, 0.01, format_bytes)
    return str(title)


def largest_batch(jobs: Jobs) -> str:
    run = _under_torchrun(jobs)
    largest = ask("plan", run.logdir, "--json", "--no-cache")["max_batch_size"]
    _expect("there is a largest batch", largest is not None, True)
    fitting, too_large = (
        jobs.train(f"batch-{batch}", None, torchrun=True, ranks=jobs.machine.gpus, batch=batch, steps=3)
        for batch in (largest, math.floor(largest / _LEAST_BATCH_SHARE) + 1)
    )
    growth_bytes = fitting.succeeded().truths[0]["peak_allocated_bytes"] - run.truths[0]["peak_allocated_bytes"]
    _expect(
        f"{largest:,} is {_LEAST_BATCH_SHARE:.0%} of a batch that runs out",
        "CUDA out of memory" in too_large.output,
        True,
    )
    change_bytes = ask("plan", run.logdir, "--batch-size", largest, "--json", "--no-cache")["memory_change_bytes"]
    seen = _expect_near("the peak's growth", change_bytes, growth_bytes, 0.05, format_bytes)
    return f"{largest:,} fits, and is {_LEAST_BATCH_SHARE:.0%} of a batch that does not; {seen}"


def probe(jobs: Jobs) -> str:
    jobs.need_two_gpus()
    flags = ["--logdir", "logs", "--backend", "nccl", "--max-mib", "16", "--rounds", "2"]
    run = jobs.run("probe", [*torchrun(2), "-m", "ddp_buckets_plugin.probe", *flags]).succeeded()
    rates = {each["name"]: each["busbw_bytes_per_s"] for each in run.report["ranks"][0]["communication"]}
    _expect("all-reduce has a bandwidth", bool(rates.get("nccl:all_reduce")), True)
    return "it ends cleanly, and its run has a bandwidth"


def _for_both_launches() -> dict[str, Callable[[Jobs], str]]:
    claims = {
        "one recorded trace for each rank": one_trace_for_each_rank,
        "buckets equal the reducer's": buckets,
        "tensor sizes equal torch's": tensor_sizes,
        "the peak equals torch.cuda's": peak,
    }
    starts = {"torchrun": _under_torchrun, "mp.spawn": _spawned}
    return {f"{way}: {claim}": partial(claims[claim], start=starts[way]) for way in starts for claim in claims}


CHECKS: dict[str, Callable[[Jobs], str]] = {
    **_for_both_launches(),
    "torchrun: recording leaves the weights as they are": partial(same_weights, start=_under_torchrun),
    "mp.spawn: recording leaves the weights as they are": partial(same_weights, start=_with_true_values),
    "Fingerprints prove the replicas equal": replicas_in_sync,
    "The default window is steady": steady_window,
    "Unprofiled steps take what they do without us": unprofiled_time,
    "The history's steps take that too": history_clock,
    "A stuck rank is named while NCCL waits": stuck_rank,
    "The parts of the peak add up": parts_of_the_peak,
    "A process's size equals NVML's": process_size,
    "A healthy job raises no alarm": no_alarm,
    "The line that made a context is named": context_line,
    "A context on another GPU is found": extra_context,
    "The start-up watch leaves workers alone": workers_unwatched,
    "A script can choose its own GPUs": script_chooses_gpus,
    "A slow DataLoader is found": slow_loader,
    "A planted .item() is found": planted_item,
    "The record reaches a profiler of all threads": all_threads,
    "CUDA graph: the window closes": graph_window,
    "CUDA graph: the weights stay as they are": partial(same_weights, start=_graphed),
    "Out of memory at once: the snapshot is true": partial(snapshot, from_step=0),
    "Out of memory later: the snapshot is true": partial(snapshot, from_step=12),
    "Out of memory: the log alone explains it": partial(failure_from, file="output.log", cause="too_large"),
    "Out of memory: the snapshot alone explains it": partial(
        failure_from, file="logs/oom-rank0.pickle", cause="too_large"
    ),
    "The largest batch really fits": largest_batch,
    "The probe runs on NCCL": probe,
}
