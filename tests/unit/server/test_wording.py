import re
from pathlib import Path

import ddp_buckets_plugin
from ddp_buckets_plugin.cli.main import COMMANDS
from ddp_buckets_plugin.server.wording import FLAG_WORDS
from tests.support.command_line import help_of

PACKAGE = Path(ddp_buckets_plugin.__file__).parent
#: What these say never reaches the tab.
COMMAND_LINE_ONLY = ("cli/", "recorder/", "render/", "review/gates.py", "loading/cluster.py")


def test_the_tab_has_words_for_each_flag_that_a_sentence_names():
    ours = {flag for command in COMMANDS for flag in re.findall(r"--[\w-]+", help_of(command))}
    sources = (
        path for path in PACKAGE.rglob("*.py") if not path.relative_to(PACKAGE).as_posix().startswith(COMMAND_LINE_ONLY)
    )

    # Docstrings put code between two backticks, and sentences between one.
    named = {flag for path in sources for flag in re.findall(r"(?<!`)`(--[a-z-]+)", path.read_text(encoding="utf-8"))}

    assert "--max-trace-gib" in named
    assert named & ours <= FLAG_WORDS.keys()
