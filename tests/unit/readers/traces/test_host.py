import json

import numpy as np
import pytest

from ddp_buckets_plugin.readers.traces.events import decode_batch
from ddp_buckets_plugin.readers.traces.host import Spans


def calls_within(random, start_us, end_us, parent, found):
    """Add random calls as (start, end, position of the caller)."""
    edges_us = np.sort(random.uniform(start_us, end_us, 2 * random.integers(parent < 0, 5)))
    for from_us, to_us in edges_us.reshape(-1, 2):
        if to_us - from_us > 1:
            found.append((from_us, to_us, parent))
            calls_within(random, from_us, to_us, len(found) - 1, found)


@pytest.mark.parametrize("seed", range(10))
def test_each_span_finds_its_caller_on_its_own_thread(seed):
    random, calls, thread = np.random.default_rng(seed), [], []
    for number in range(3):
        calls_within(random, 0, 1e4, -1, calls)
        thread += [number] * (len(calls) - len(thread))
    start_us, end_us, parent = map(np.array, zip(*calls, strict=True))
    rows = random.permutation(len(calls))

    spans = Spans.of(rows, start_us[rows], end_us[rows], np.array(thread)[rows], rows)

    assert spans.parent.tolist() == parent.tolist()
    assert spans.is_innermost.tolist() == [row not in parent for row in range(len(calls))]


@pytest.mark.parametrize("args", [{}, {"list": [{"a": 1}, {"a": 2}]}, {"text": "}, {}"}])
def test_an_events_process_is_found_past_what_looks_like_the_end_of_an_event(args):
    batch = decode_batch(json.dumps([{"args": args, "pid": pid} for pid in range(5)]).encode())

    assert [batch.process_id(position) for position in range(5)] == [b"0", b"1", b"2", b"3", b"4"]
