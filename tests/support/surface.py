"""What a program can rely on, as plain data. ``python -m tests.support.surface`` prints it for a release."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys

from msgspec import inspect as types

from ddp_buckets_plugin.cli.main import COMMANDS, main
from ddp_buckets_plugin.review.gates import TRIGGERS
from ddp_buckets_plugin.schema import communication, comparison, memory, status, timeline
from ddp_buckets_plugin.schema.balance import Balance
from ddp_buckets_plugin.schema.comparison import Comparison
from ddp_buckets_plugin.schema.plan import Plan
from ddp_buckets_plugin.schema.report import Report
from ddp_buckets_plugin.server.loader import DdpBucketsLoader

_FUNCTIONS = (
    "ddp_buckets_plugin:load",
    "ddp_buckets_plugin.recorder:record",
    "ddp_buckets_plugin.recorder:predict",
    "ddp_buckets_plugin.recorder:UnevenSampler",
    "ddp_buckets_plugin.recorder:UnevenSampler.set_epoch",
    "ddp_buckets_plugin.recorder:UnevenSampler.loss_weight",
)


def help_of(run, *words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        run([*words, "--help"])
    return text.getvalue()


def flags():
    """By command, the flags that its usage line names."""
    tensorboard = argparse.ArgumentParser()
    DdpBucketsLoader().define_flags(tensorboard)
    texts = {command: help_of(main, command) for command in COMMANDS}
    texts |= {"ddp-buckets": help_of(main), "tensorboard": tensorboard.format_help()}
    texts["-m probe"] = help_of(importlib.import_module("ddp_buckets_plugin.probe").main)
    return {name: sorted(set(re.findall(r"--[\w-]+", text.partition("\n\n")[0]))) for name, text in texts.items()}


def signatures():
    """By function, each parameter's name, kind and default."""
    parameters = {name: inspect.signature(pkgutil.resolve_name(name)).parameters.values() for name in _FUNCTIONS}
    return {name: [[one.name, one.kind.name, repr(one.default)] for one in own] for name, own in parameters.items()}


def keys(kind):
    """Each path in a result's JSON, with the types and the literal values that it may hold."""
    found = {}

    def walk(node, path):
        match node:
            case types.StructType():
                for field in node.fields:
                    walk(field.type, f"{path}.{field.encode_name}")
            case types.UnionType():
                for member in node.types:
                    walk(member, path)
            case types.VarTupleType() | types.ListType():
                walk(node.item_type, f"{path}[]")
            case types.DictType():
                walk(node.value_type, f"{path}.*")
            case types.LiteralType():
                found.setdefault(path, []).extend(f"={value}" for value in node.values)
            case types.NoneType():
                pass
            case _:
                found.setdefault(path, []).append(type(node).__name__.removesuffix("Type").lower())

    walk(types.type_info(kind), "")
    return {path: " ".join(held) for path, held in found.items()}


def type_names(kind=Report, found=None):
    """The classes that ``load`` returns, by where they can be imported."""
    found = set() if found is None else found
    found.add(f"{kind.__module__}:{kind.__name__}")
    pending = [field.type for field in types.type_info(kind).fields]
    while pending:
        node = pending.pop()
        if isinstance(node, types.StructType):
            type_names(node.cls, found)
        pending += [
            *getattr(node, "types", ()),
            *filter(None, (getattr(node, a, None) for a in ("item_type", "value_type"))),
        ]
    return sorted(found)


def results():
    return {
        "report": Report,
        "plan": Plan,
        "balance": Balance,
        "compare": Comparison,
        "runs": status.RunListing,
        "progress": status.Progress,
        "timeline": timeline.Timeline,
        "ranks_timeline": timeline.RanksTimeline,
        "arrivals": communication.Arrivals,
        "memory_curve": memory.MemoryCurve,
        "peer": comparison.TbProfilerTable,
    }


def surface():
    return {
        "flags": flags(),
        "signatures": signatures(),
        "types": type_names(),
        "ids": sorted(TRIGGERS),
        "keys": {name: keys(kind) for name, kind in results().items()},
    }


if __name__ == "__main__":
    json.dump(surface(), sys.stdout, indent=1)
