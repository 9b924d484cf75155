"""The flags and imports that the manual shows are public, so each must exist."""

import argparse
import pkgutil
import re
from pathlib import Path

from ddp_buckets_plugin.cli.main import COMMANDS
from ddp_buckets_plugin.server.loader import DdpBucketsLoader
from tests.support.command_line import help_of

ROOT = Path(__file__).parents[2]
#: The other pages are for maintainers.
MANUAL = "\n".join(
    path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    if path.stem not in ("code", "testing", "benchmarks")
)


def test_every_flag_that_follows_a_command_is_one_of_its_flags():
    uses = re.findall(rf"ddp-buckets ({'|'.join(COMMANDS)})\b((?:(?! -- )[^`\n#])*)", MANUAL)
    flags = {(command, flag) for command, rest in uses for flag in re.findall(r"--[a-z][\w-]+", rest)}

    assert len(flags) > 10
    assert [(command, flag) for command, flag in flags if flag not in help_of(command)] == []


def test_every_flag_for_tensorboard_is_defined():
    parser = argparse.ArgumentParser()
    DdpBucketsLoader().define_flags(parser)
    flags = set(re.findall(r"--ddp_buckets_\w+", MANUAL))

    assert flags
    assert [flag for flag in flags if flag not in parser.format_help()] == []


def test_every_import_works():
    imports = re.findall(r"from (ddp_buckets_plugin[\w.]*) import (\w+(?:, \w+)*)", MANUAL)

    assert imports
    assert all(pkgutil.resolve_name(f"{module}:{name}") for module, names in imports for name in names.split(", "))
