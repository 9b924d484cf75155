"""``ddp-buckets`` as a user runs it."""

import contextlib
import io
import sys
from typing import NamedTuple

from ddp_buckets_plugin.cli.main import main

#: For tests that need a process of its own.
COMMAND = [sys.executable, "-m", "ddp_buckets_plugin"]


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


def ddp_buckets(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return Finished(status, stdout.getvalue(), stderr.getvalue())


def flowing(text):
    """Undo the wrapping of lines."""
    return " ".join(text.split())


def help_of(command):
    return ddp_buckets(command, "--help").stdout
