import json
from pathlib import Path

import pytest

from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time, name_ranks


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        ([1], "rank 1"),
        ([2, 1], "ranks 1 and 2"),
        (range(1, 8), "ranks 1–7"),
        ([0, 2, 3, 4, 9], "ranks 0, 2–4 and 9"),
        (range(0, 2048, 2), "1,024 ranks"),
    ],
)
def test_ranks_are_named_briefly(ranks, name):
    assert name_ranks(ranks) == name


@pytest.mark.parametrize(("kind", "write"), [("bytes", format_bytes), ("time", format_time), ("rate", format_rate)])
def test_numbers_read_as_they_do_in_the_tab(kind, write):
    examples = json.loads((Path(__file__).parents[2] / "fixtures/number_formats.json").read_text(encoding="utf-8"))[
        kind
    ]

    assert [write(value) for value, _ in examples] == [text for _, text in examples]
