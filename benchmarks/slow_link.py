"""The tool that runs a command on a loopback of limited rate, as ``TOOL RATE COMMAND...``. It needs root."""

import argparse
from pathlib import Path

_DEFAULT = Path(__file__).resolve().parents[1] / "scripts" / "slow-link"


def add_slow_link_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slow-link", type=Path, default=_DEFAULT, metavar="TOOL", help=__doc__)


def slow_link_of(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Path:
    tool: Path = args.slow_link
    if not tool.is_file():
        parser.error(f"there is no {tool}; pass --slow-link")
    return tool
