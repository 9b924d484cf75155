"""Where results go: standard output, or the file that was asked for."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.render.advice import pasteable
from ddp_buckets_plugin.render.document import Document
from ddp_buckets_plugin.render.markdown import to_markdown
from ddp_buckets_plugin.render.safe_text import console, encode_json, plain


def add_format_arguments(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown sized for a pull-request comment")
    formats.add_argument("--html", metavar="FILE", help="write one HTML file that opens with no server or network")
    return formats


def print_json(value: object) -> None:
    print_bytes(encode_json(value) + b"\n")


def print_documents(documents: Iterable[Document], as_markdown: bool) -> None:
    if as_markdown:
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


def write_file(path: str, body: bytes) -> None:
    try:
        Path(path).write_bytes(body)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {plain(path)}", file=sys.stderr)


def print_advice(document: Document, code: str | None) -> None:
    print_documents([document], as_markdown=False)
    if code:
        print(pasteable(code))
