"""Reports that ``report --json`` saved, which stand in for traces that nobody wants to keep."""

import json
from pathlib import Path

import msgspec

from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.loading.logdir.files import first_names
from ddp_buckets_plugin.loading.migration import from_schema_1
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.readers.traces.sniff import HEAD_BYTES, may_be_trace
from ddp_buckets_plugin.schema.report import Report, RunReport

_SCHEMA = Report(runs=()).schema


class _Version(msgspec.Struct):
    schema: int


def is_saved_report(path: str) -> bool:
    """Whether ``path`` is a local file that is no trace."""
    file = Path(path)
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return not may_be_trace(file.name, stream.read(HEAD_BYTES))


def load_saved_run(path: str, name: str | None = None) -> RunReport:
    """Return the report's only run, or else the one called ``name``."""
    runs = _decode(path).runs
    chosen = runs if len(runs) == 1 else [run for run in runs if name in (run.name, run.name.rpartition("/")[2])]
    if len(chosen) != 1:
        names = first_names([run.name for run in runs])
        raise UsageError(
            f"{path} holds {counted(len(runs), 'run')} ({names}). Save one run with `ddp-buckets report RUN --json`."
        )
    return chosen[0]


def _decode(path: str) -> Report:
    try:
        # Given bytes, json tells their encoding. PowerShell's `>` writes UTF-16.
        saved = json.loads(Path(path).read_bytes())
        schema = msgspec.convert(saved, _Version).schema
        if schema > _SCHEMA:
            raise InputError(
                f"{path} has report schema {schema}, and this release reads up to {_SCHEMA}. Upgrade DDP Buckets."
            )
        return msgspec.convert(from_schema_1(saved) if schema == 1 else saved, Report, str_keys=True)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = str(error)
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks the parts of one ({error!r})"
    raise InputError(f"{path} is not a report saved by `ddp-buckets report --json`: {cause}.")
