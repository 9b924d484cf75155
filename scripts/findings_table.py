"""Write the tables of docs/findings.md from the declarations, or with --check, fail if they are out of date."""

import argparse
import re
import sys
from pathlib import Path

from ddp_buckets_plugin.advice.findings.registry import RULES
from ddp_buckets_plugin.model.problem import ProblemKind

TARGET = Path(__file__).resolve().parents[1] / "docs" / "findings.md"
_ROWS = re.compile(r"(?:^\| \[?`.*\n)+", re.MULTILINE)


def table_rows(*rows: tuple[str, ...]) -> str:
    """Each row starts with an id and ends with a page."""
    return "".join(f"| [`{id}`]({page}) | {' | '.join(cells)} |\n" for id, *cells, page in rows)


def generate(text: str) -> str:
    findings = ((r.id, (r.advise.__doc__ or "").rstrip("."), ", ".join(r.severities), r.page) for r in RULES.values())
    tables = iter((table_rows(*findings), table_rows(*((kind.id, kind.meaning, kind.page) for kind in ProblemKind))))
    return _ROWS.sub(lambda _: next(tables), text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if the tables are out of date")
    text = TARGET.read_text(encoding="utf-8")
    if not parser.parse_args().check:
        TARGET.write_text(generate(text), encoding="utf-8", newline="\n")
    elif text != generate(text):
        print(f"{TARGET} is out of date. Run: python scripts/findings_table.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
