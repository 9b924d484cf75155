"""Turn a job's traces into fixtures: small, with fixed names, and with nothing that names this machine."""

import gzip
import json
import re
import shutil
import socket
from pathlib import Path

from msgspec.structs import replace

from ddp_buckets_plugin.records.codec import decode_record, encode_record

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
HOST = "fixture-host"


def keep_traces(logdir, fixture, simulated=None):
    """Replace ``fixture`` by the traces in ``logdir``. Reports on them then show the sentence ``simulated``."""
    shutil.rmtree(fixture, ignore_errors=True)
    fixture.mkdir(parents=True)
    for path in logdir.glob("*.pt.trace.json*"):
        trace = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        trace["traceName"] = f"rank{trace['distributedInfo']['rank']}.pt.trace.json"
        if simulated:
            trace = {"ddp_buckets_simulated": simulated, **trace}
        if "ddp_buckets" in trace:
            record = replace(decode_record(trace["ddp_buckets"]), host=HOST, commit=None)
            trace["ddp_buckets"] = json.loads(encode_record(record))
        text = json.dumps(trace, separators=(",", ":")).replace(json.dumps(socket.gethostname()), json.dumps(HOST))
        # Compiled kernels name their files in the compiler's cache.
        text = re.sub(r'"/[^"]*/([^"/]+)"', r'"\1"', text)
        (fixture / f"{trace['traceName']}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
