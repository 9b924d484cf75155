"""Run reports built in code, for whatever reads a report and not traces."""

import math
import statistics

from msgspec.structs import replace

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Bucket, Buckets, Cap, Parameter
from ddp_buckets_plugin.schema.communication import CauseTime, Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.figures import RankReport, StepInfo
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess, RankMemory
from ddp_buckets_plugin.schema.report import Model, RunReport, RunSummary, Setting

HOSTILE_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(1)</script>",
    "<!--<script>",
    "**bold** _it_ [link](https://example.invalid) ![i](x) | cell ~~s~~ $x$",
    "@someone #12 GH-3 :smile: www.example.invalid",
    "a`b` ``` `<b>x</b>` `",
    "back\\|slash\\",
    "\x1b[31mred\x1b]0;title\x07\x9b2J\u202eevil",
    "[bold red]markup[/] [/nothing]",
    "line\n# heading\r\n- item",
    "# heading",
    "bad\udc80byte",
    "=1+1",
    "+1",
    "-1",
    " @SUM(A1)",
    'quote";=cmd',
]


def bucket(*members, dtype="float32"):
    """A bucket of parameters, each given as a shape or as ``(name, shape)``."""
    pairs = [member if isinstance(member[0], str) else (None, member) for member in members]
    parameters = tuple(Parameter(name=name, shape=shape, bytes=4 * math.prod(shape)) for name, shape in pairs)
    size = sum(parameter.bytes for parameter in parameters)
    return Bucket(bytes=size, wire_bytes=size, dtype=dtype, parameters=parameters, as_predicted=True)


def finding(id, severity="warning", **overrides):
    texts = {"title": f"Title of {id}", "detail": f"Detail of {id}.", "fix": f"Fix of {id}."}
    return Finding(id=id, severity=severity, view="buckets", **texts | overrides)


def operation(name="gloo:all_reduce", **overrides):
    figures = {"calls": 4, "total_bytes": 4000, "avg_bytes": 1000, "total_latency_us": 800.0, "avg_latency_us": 200.0}
    figures |= {"transfer_us": 400.0, "avg_transfer_us": 100.0, "algbw_bytes_per_s": 1e7, "busbw_bytes_per_s": 1e7}
    return OperationStats(name=name, **figures | overrides)


def memory(peak_mib=100, **overrides):
    figures = {"parameter_bytes": 10 * MIB, "gradient_bytes": 10 * MIB, "bucket_bytes": 10 * MIB}
    figures |= {"peak_allocated_bytes": peak_mib * MIB, "total_bytes": peak_mib * MIB, "scope": "allocator"}
    return RankMemory(**figures | overrides)


def step_times(step, duration_us):
    shares = {"compute": 0.8, "transfer": 0.05, "waiting": 0.05, "host": 0.1}
    causes = tuple(CauseTime(cause, None, share * duration_us) for cause, share in shares.items())
    return StepTimes(
        step=step,
        duration_us=duration_us,
        causes=causes,
        transfer_us=None,
        wait_us=0.05 * duration_us,
        overlap_pct=50.0,
    )


def run_report(name="run", steps_ms=(100, 101, 99), rank_count=2, buckets=None, settings=None, rank=None, **overrides):
    """A healthy DDP run. ``rank`` overrides fields of every rank, and ``settings`` maps names to recorded values."""
    steps = tuple(step_times(number, 1e3 * time_ms) for number, time_ms in enumerate(steps_ms))
    typical = step_times(None, 1e3 * statistics.fmean(steps_ms))
    layout = tuple([bucket((10,), (10, 20)), bucket((20,), (20, 30))] if buckets is None else buckets)
    first = RankReport(
        **dict.fromkeys(["host", "pid", "gpu", "device_name"]),
        rank=0,
        file="rank0.json",
        complete=True,
        batch_size=8,
        overlap_pct=50.0,
        communication=(operation(),),
        typical_step=typical,
        steps=steps,
        bucket_times=(),
        memory=memory(),
    )
    first = replace(first, **rank or {})
    cap = Cap(source="recorded", low_mb=25, high_mb=25, description="cap 25 MiB")
    report = RunReport(
        name=name,
        world_size=rank_count,
        traced=True,
        strategy="ddp",
        verdict="Two all-reduces per step.",
        model=Model(trained_elements=sum(math.prod(one.shape) for each in layout for one in each.parameters) or None),
        summary=RunSummary(
            rank_count=rank_count,
            bucket_count=len(layout) or None,
            step_us=1e3 * statistics.median(steps_ms),
            mean_step_us=typical.duration_us,
        ),
        steps=tuple(
            StepInfo(
                number=step.step,
                steady=True,
                duration_us=step.duration_us,
                samples=first.batch_size and first.batch_size * rank_count,
            )
            for step in steps
        ),
        settings={key: Setting(value, "recorded") for key, value in (settings or {}).items()},
        buckets=Buckets(observed=layout, predicted=layout, agreement="exact", cap=cap, syncs_per_step=1),
        communication=Communication(matched=4, exposed_us=0.1 * typical.duration_us),
        ranks=tuple(replace(first, rank=n, file=f"rank{n}.json") for n in range(rank_count)),
    )
    return replace(report, **overrides)


def named_everywhere(name):
    """A report with ``name`` in every place that a trace or a file name can reach."""
    sentence = f"{name} and `{name}` here."
    return run_report(
        name,
        buckets=[bucket((name, (10,))), bucket((f"{name}2", (20,)))],
        settings={name: name},
        rank={"communication": (operation(name),), "device_name": name, "host": name, "unknown": {"wait": sentence}},
        verdict=sentence,
        backend=name,
        simulated=name,
        problems=(Problem("repaired", name, sentence),),
        findings=(finding("straggler", title=sentence, detail=sentence, fix=name),),
        gpus=(Gpu(host=name, index=0, name=name, total_bytes=1, processes=(GpuProcess(pid=1, rank=0, bytes=1),)),),
    )
