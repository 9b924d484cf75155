"""The logdirs to look in, and the names of the runs below them."""

import re

from msgspec import Struct

from ddp_buckets_plugin.runs.files import printable
from ddp_buckets_plugin.runs.storage import absolute, is_remote


class Logdir(Struct, frozen=True):
    #: An absolute path or a URL.
    location: str
    #: What ``--logdir_spec`` calls it.
    label: str | None = None

    def run_name(self, folder: str) -> str:
        """Name the run in ``folder``, a path below the logdir, as torch-tb-profiler and TensorBoard do."""
        if self.label:
            return printable(self.label) + (f"/{folder}" if folder else "")
        return folder or printable(re.split(r"[/\\]", self.location)[-1] or self.location)


def parse_logdir_spec(spec: str) -> list[Logdir]:
    """Read TensorBoard's ``name:path,name:path,path``."""
    logdirs = []
    for entry in filter(None, spec.split(",")):
        label, colon, path = entry.partition(":")
        is_path = is_remote(entry) or entry.startswith("/") or re.match(r"[A-Za-z]:\\", entry)
        logdirs.append(Logdir(absolute(path), label) if colon and not is_path else Logdir(absolute(entry)))
    return logdirs
