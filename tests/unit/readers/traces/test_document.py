"""The streaming parser, held against the standard json module."""

import gzip
import io
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.readers.traces.document import JsonDocument
from ddp_buckets_plugin.readers.traces.repair import mend
from ddp_buckets_plugin.readers.traces.source import Damage, text_blocks

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)

HOSTILE = ['}, {"ph": "X"', '"traceEvents": [', "}]}", '"', "\\", "\n", "N/A,", ": ,", "é", "😀", " ", "a"]
strings = st.lists(st.sampled_from(HOSTILE), max_size=3).map("".join)
values = strings | st.sampled_from(
    [None, True, -0.5, 1e-7, 10**15, [], {}, [[1], [2]], [{"ph": 1}, {"name": "]"}], {"traceEvents": [{"ts": 1}]}]
)
objects = st.dictionaries(strings.filter(bool), values, max_size=2)
events = st.fixed_dictionaries({"name": strings, "ts": st.floats(0, 1e16), "args": objects})


@st.composite
def documents(draw):
    document = {**draw(objects), "traceEvents": draw(st.lists(events, max_size=6)), **draw(objects)}
    style = {"indent": draw(st.sampled_from([None, 0, 2])), "sort_keys": draw(st.booleans())}
    return json.dumps(document, ensure_ascii=draw(st.booleans()), **style).encode()


def parse(data, block_bytes):
    damage = Damage()
    document = JsonDocument(text_blocks(io.BytesIO(data), Limits(), damage, block_bytes), Limits(), damage)
    found = [event for batch in (document.batches() if document.open() else ()) for event in batch.events]
    return (
        [{"name": event.name, "ts": event.ts, "args": json.loads(bytes(event.args))} for event in found],
        {key: json.loads(value) for key, value in document.members.items()},
        damage,
    )


@seeded
@given(documents(), st.integers(1, 400), st.booleans())
def test_any_document_at_any_block_size_reads_as_json_does(text, block_bytes, packed):
    expected = json.loads(text)

    found, members, damage = parse(gzip.compress(text) if packed else text, block_bytes)

    assert found == expected.pop("traceEvents")
    assert (members, damage) == (expected, Damage())


@settings(seeded, max_examples=25)
@given(documents(), st.integers(1, 400))
def test_every_cut_gives_a_flagged_and_growing_prefix(text, block_bytes):
    expected, count = json.loads(text)["traceEvents"], 0

    for size in range(len(text)):
        found, _, damage = parse(text[:size], block_bytes)

        assert damage == Damage(truncated=True)
        assert found == expected[: max(count, len(found))]
        count = len(found)
    assert count == len(expected)


@seeded
@given(documents())
def test_mending_leaves_valid_json_as_it_is(text):
    assert mend(text) == text
