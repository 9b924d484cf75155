import csv
import io

import pytest

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.render.csv_tables import TABLE_NAMES, comparison_csv, table_csv
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.run_reports import HOSTILE_NAMES, named_everywhere, operation, run_report


def rows(body):
    return list(csv.DictReader(io.StringIO(body.decode(), newline=""), strict=True))


@pytest.mark.parametrize("table", TABLE_NAMES)
def test_no_name_is_a_formula_or_breaks_a_row(table):
    body = table_csv(map(named_everywhere, HOSTILE_NAMES), table)

    found = rows(body)
    assert list(dict.fromkeys(row["run"].removeprefix("'") for row in found)) == list(map(plain, HOSTILE_NAMES))
    assert len(found) == len(body.splitlines()) - 1
    assert not [cell for row in found for cell in row.values() if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert {row["simulated"] for row in found} == {"True"}


def test_numbers_are_exact_and_an_unknown_is_empty():
    run = run_report(rank={"communication": (operation(total_bytes=8_965_794_641, transfer_us=None),)})

    found = rows(table_csv([run], "communication"))

    assert [(row["rank"], row["total_bytes"], row["transfer_us"]) for row in found] == [
        ("0", "8965794641", ""),
        ("1", "8965794641", ""),
    ]


def test_a_negative_number_stays_a_number():
    comparison = compare_runs(run_report(), run_report(steps_ms=(80, 81, 79)))

    assert rows(comparison_csv(comparison))[1]["change"] == "-20000.0"


def test_an_unknown_table_lists_the_real_ones():
    with pytest.raises(UsageError, match="communication, buckets"):
        table_csv([], "kernels")
