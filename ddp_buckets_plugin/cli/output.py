"""Where results go: standard output, or the file that was asked for."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.logdir.readers import READERS
from ddp_buckets_plugin.render.advice import pasteable
from ddp_buckets_plugin.render.document import Document
from ddp_buckets_plugin.render.safe_text import console, encode_json, plain

#: These lead to whatever the shell opened, which may be a regular file.
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_PAGE_START = re.compile(rb'<!DOCTYPE html>.*<script type="application/json" id="ddp-buckets-data">', re.DOTALL)
#: Room for the title, which holds the names of two runs.
_PAGE_START_BYTES = 64 << 10


def add_format_arguments(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown sized for a pull-request comment")
    formats.add_argument(
        "--html", type=_destination, metavar="FILE", help="write one HTML file that opens with no server or network"
    )
    return formats


def print_json(value: object) -> None:
    print_bytes(encode_json(value) + b"\n")


def print_documents(documents: Iterable[Document], as_markdown: bool) -> None:
    if as_markdown:
        from ddp_buckets_plugin.render.markdown import to_markdown

        print_bytes(to_markdown(documents).encode())
        return
    # rich takes as long to import as a small run takes to read.
    from ddp_buckets_plugin.render.text import print_text

    print_text(console(), documents)


def print_bytes(body: bytes) -> None:
    """Print UTF-8 whatever the locale, as it is bound for a file or another program."""
    sys.stdout.flush()
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(body)
    else:
        sys.stdout.write(body.decode())
    sys.stdout.flush()


def write_page(path: str, body: bytes) -> None:
    with _writing(path):
        if file := _file_to_replace(path):
            _replace(file, body)
        else:
            with Path(path).open("ab") as stream:
                stream.write(body)
    print(f"Wrote {plain(path)}", file=sys.stderr)


def _destination(path: str) -> str:
    """Find out before the work whether its result can be written."""
    with _writing(path):
        if file := _file_to_replace(path):
            tempfile.TemporaryFile(dir=file.parent).close()
    return path


def _file_to_replace(path: str) -> Path | None:
    """Return None for a stream. Refuse a file that holds anything but a page of ours."""
    given = Path(path)
    if _DESCRIPTOR.fullmatch(path) or given.is_fifo() or given.is_char_device():
        return None
    file = Path(os.path.realpath(path))
    try:
        # Opening it for writing too respects a page that was made read-only.
        with file.open("r+b") as stream:
            head = stream.read(_PAGE_START_BYTES)
    except FileNotFoundError:
        return file
    # An empty file is usually from `mktemp`, but may be a trace that its job has only begun.
    if _PAGE_START.match(head) or not (head or any(reader.recognises(file.name, head) for reader in READERS)):
        return file
    raise UsageError(
        f"{path} exists and is no HTML report of DDP Buckets, so it is not overwritten. `--html` takes the name of "
        "the file to write, as in `--html report.html`."
    )


def _replace(file: Path, body: bytes) -> None:
    with replacing(file) as partial, partial.open("wb") as stream:
        if file.exists():
            shutil.copymode(file, partial)
        stream.write(body)


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def print_advice(document: Document, code: str | None) -> None:
    print_documents([document], as_markdown=False)
    if code:
        print(pasteable(code))
