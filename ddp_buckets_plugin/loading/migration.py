"""Turn a saved report of schema 1 into one of schema 2. Nothing else knows of the older form.

Keys that schema 2 lacks are left in, and skipped by the decoder.
"""

import math
import statistics
from typing import Any

Json = dict[str, Any]

_STRATEGY_BY_KIND = {"ddp": "ddp", "data_parallel": "data_parallel", "single_process": "none"}


def from_schema_1(report: Json) -> Json:
    for run in report["runs"]:
        # The first release had no sync status, causes or throughput, and fewer rules.
        run["rules"] = 2 if "sync" in run else 1
        run["traced"] = run["kind"] is not None
        run.setdefault("strategy", _STRATEGY_BY_KIND.get(run["kind"]))
        run.setdefault("sync", {"summary": "This report was saved before replicas were checked."})
        _one_layout(run)
        shapes = (parameter["shape"] for bucket in run["buckets"]["observed"] for parameter in bucket["parameters"])
        run["model"] = {"trained_elements": sum(map(math.prod, shapes)) or None}
        for rank in run["ranks"]:
            for step in filter(None, (rank["typical_step"], *rank["steps"])):
                step["causes"] = step.get("causes") or _causes(step)
            _one_stack(rank["memory"])
            if run["rules"] == 1:
                _forget_miscounts(run, rank["memory"])
        _mean_step(run)
        _memory(run["memory"])
        if cap := run["settings"].get("bucket_cap_mb"):
            cap["value"] = cap["value"].replace(" to ", "–")
    return report | {"schema": 2}


def _one_layout(run: Json) -> None:
    sharding = run.get("sharding")
    if sharding and run["kind"] != "ddp":
        run["buckets"] = sharding["layout"] | {"noun": sharding["noun"]}
    elif run.get("units") and not run["buckets"]["observed"]:
        run["buckets"] |= {"noun": "call", "observed": run["units"]}
    run["summary"]["bucket_count"] = len(run["buckets"]["observed"]) or None


def _causes(step: Json) -> list[Json]:
    waiting_us = step.get("exposed_wait_us") or 0.0
    times_us = {
        "compute": step["compute_us"] + step["overlapped_us"],
        "transfer": step["exposed_us"] - waiting_us,
        "waiting": waiting_us,
        "unknown": step["other_us"],
    }
    return [{"cause": cause, "phase": None, "us": us} for cause, us in times_us.items() if us > 0]


def _mean_step(run: Json) -> None:
    steady = {step["number"] for step in run["steps"] if step["steady"]}
    times_us = [step["duration_us"] for rank in run["ranks"] for step in rank["steps"] if step["step"] in steady]
    run["summary"].setdefault("mean_step_us", statistics.fmean(times_us) if times_us else None)


def _one_stack(memory: Json) -> None:
    """On the CPU, the peak was the profiler's own count, which lacks the model."""
    _name_unsplit_tensors(memory["parts"])
    if memory["scope"] not in ("tensors", None) or memory["peak_reserved_bytes"] or not memory["peak_allocated_bytes"]:
        return
    if at_peak := memory.get("at_peak"):
        memory["peak_allocated_bytes"] = memory["total_bytes"] = at_peak["bytes"]
        memory["parts"] = [part | {"source": "measured"} for part in at_peak["parts"]]
        memory["scope"] = "allocator" if memory["parameter_bytes"] else "tensors"
    else:
        known = ("parameter_bytes", "bucket_bytes", "optimizer_bytes", "uncounted_gradient_bytes")
        memory["peak_allocated_bytes"] += sum(memory.get(key) or 0 for key in known)


def _forget_miscounts(run: Json, memory: Json) -> None:
    """The first release took sharded gradients for whole, and its CPU peak holds any buckets made in the window."""
    keys = ["gradient_bytes"] if run["kind"] == "other_distributed" else []
    if memory["scope"] == "tensors" and run["buckets"]["rebuilds"]["count"]:
        keys.append("peak_allocated_bytes")
    for key in filter(memory.get, keys):
        memory["unknown"][key] = (
            f"An earlier release counted {memory[key]:,} bytes, by a method that does not fit this job."
        )
        memory[key] = None


def _memory(memory: Json) -> None:
    if memory.get("view_peak_saving_bytes") is not None:
        memory["view_saving_bytes"] = memory["view_peak_saving_bytes"]
    for failure in memory.get("out_of_memory", ()):
        _name_unsplit_tensors(failure["parts"])


def _name_unsplit_tensors(parts: list[Json]) -> None:
    for part in parts:
        if part["category"] == "activations":
            part["category"] = "tensors"
