"""A real TensorBoard on a free port of the loopback interface, and a client for the tab's routes.

The benchmarks use it too, which is why it has types.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from email.message import Message
from pathlib import Path
from typing import Any

PATIENCE_S = 300

#: Status, headers and body.
Reply = tuple[int, Message, bytes]

_URL = re.compile(r"http://127\.0\.0\.1:\d+/\S*(?=\s)")
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running_tensorboard(
    *args: object, env: Mapping[str, str] | None = None, python: object = sys.executable
) -> Iterator[str]:
    """Yield the base URL, which ends in a slash. ``env`` adds to this process's environment."""
    command = [python, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", "--load_fast=false", *args]
    with serving(command, env) as (_, url):
        yield url


@contextmanager
def serving(
    command: Sequence[object], env: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Run a server in an empty folder, and yield its process and the first URL that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": folder, **(env or {})},
                stdout=output,
                stderr=output,
            )
        try:
            wait_for(lambda: _URL.search(log.read_text(errors="replace")) or process.poll() is not None)
            printed = _URL.search(log.read_text(errors="replace"))
            assert printed, "the server did not start"
            yield process, printed[0]
        finally:
            process.kill()
            process.wait()
            # pytest shows this when a test fails.
            print(log.read_text(errors="replace"), file=sys.stderr)


def wait_for(condition: Callable[[], Any]) -> Any:
    """Return the first true value of ``condition()``."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def fetch(url: str, method: str = "GET") -> Reply:
    """An error status is a reply like any other."""
    try:
        response = _NO_PROXY.open(urllib.request.Request(url, method=method), timeout=PATIENCE_S)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def ask(base_url: str, route: str, **params: object) -> Reply:
    """Poll one of the tab's routes until it has loaded."""
    url = f"{base_url}data/plugin/ddp_buckets/{route}?{urllib.parse.urlencode(params)}"
    loaded: Reply = wait_for(lambda: (reply := fetch(url))[0] != 202 and reply)
    return loaded


def ask_json(base_url: str, route: str, **params: object) -> Any:
    status, _, body = ask(base_url, route, **params)
    assert status == 200, body
    return json.loads(body)


def run_names(base_url: str, **params: object) -> list[str]:
    listing = wait_for(lambda: not (reply := ask_json(base_url, "runs", **params))["scanning"] and reply)
    return [run["name"] for run in listing["runs"]]
