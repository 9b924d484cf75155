"""Made-up dumps of the flight recorder, in the shape that torch 2.14 writes on NCCL."""

import pickle

TORCH = "/env/lib/python3.11/site-packages/torch"
BUCKETS = (3_000_000, 6_500_000, 6_500_000, 1_200_000)
_CREATED_NS = 1_780_000_000 * 10**9


def frames(line, *in_torch):
    """``in_torch`` are pairs of file and function, the innermost first."""
    inner = [{"name": name, "filename": f"{TORCH}/{file}", "line": 100} for file, name in in_torch]
    return [*inner, {"name": "main", "filename": "/home/someone/train.py", "line": line}]


def script_call(operation, elements, line):
    return operation, elements, frames(line, ("distributed/distributed_c10d.py", operation))


def buffers(line=40):
    ddp = "nn/parallel/distributed.py"
    inner = [(ddp, "_sync_buffers"), (ddp, "_pre_forward"), (ddp, "forward"), ("nn/modules/module.py", "_call_impl")]
    return "broadcast", 512, frames(line, *inner)


STEP = (buffers(), *(("all_reduce", elements, []) for elements in BUCKETS))


def entry(number, call, is_open=False, group="0"):
    operation, elements, stack = call
    is_p2p = operation.startswith(("send", "recv"))
    return {
        **{"frames": list(stack), "record_id": number, "pg_id": int(group), "process_group": (group, "default_pg")},
        **{"thread_name": "python", "thread_id": "1396", "collective_seq_id": number, "p2p_seq_id": int(is_p2p)},
        **{"op_id": number, "profiling_name": f"nccl:{operation}", "time_created_ns": _CREATED_NS + number * 10**6},
        **{"input_sizes": [[elements]], "input_dtypes": ["Float"]},
        **{"output_sizes": [[elements]], "output_dtypes": ["Float"]},
        **{"state": "scheduled" if is_open else "completed", "retired": not is_open, "timeout_ms": 600_000},
        **{"time_discovered_started_ns": None, "time_discovered_completed_ns": None, "is_p2p": is_p2p},
    }


def history(open_calls=(), steps=3):
    """Whole steps, and then calls that never ended."""
    done = STEP * steps
    return [entry(number, call, number > len(done)) for number, call in enumerate((*done, *open_calls), 1)]


def dump(entries, world_size, **groups):
    """Other groups are given as ``g1=[0, 2]``."""
    members = {"0": list(range(world_size))} | {name[1:]: ranks for name, ranks in groups.items()}
    config = {name: {"name": name, "desc": "", "ranks": str(ranks)} for name, ranks in members.items()}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}


def dump_files(entries_by_rank, world_size=None, **groups):
    world_size = world_size or len(entries_by_rank)
    return {
        f"nccl_trace_rank_{rank}": pickle.dumps(dump(entries, world_size, **groups), 2)
        for rank, entries in entries_by_rank.items()
    }
