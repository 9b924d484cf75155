import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.record import FirstBlocks, Record, RecordedParameter
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.records import record_pb2
from ddp_buckets_plugin.records.codec import decode_record, encode_record
from tests.support.records import FULL_RECORD

RELEASED = Path(__file__).parents[2] / "fixtures" / "records" / "version-1.json"
PAYLOAD = base64.b64decode(json.loads(encode_record(FULL_RECORD))["pb"])


def value_of(payload):
    return {"v": 1, "pb": base64.b64encode(payload).decode()}


@pytest.mark.parametrize("record", [FULL_RECORD, Record(torch_version="2.3.1")], ids=["full", "bare"])
def test_a_record_comes_back_equal_with_unknown_apart_from_zero_and_empty(record):
    assert decode_record(json.loads(encode_record(record))) == record


def test_a_record_in_the_released_format_still_opens():
    assert decode_record(json.loads(RELEASED.read_text())) == FULL_RECORD


@pytest.mark.parametrize(
    ("time_us", "commit", "is_kept"), [(1250.5, "0f" * 20, True), (float("nan"), "`main`", False), (-1.0, "0f", False)]
)
def test_a_step_time_and_a_commit_come_back_unless_they_are_impossible(time_us, commit, is_kept):
    record = replace(FULL_RECORD, unprofiled_step_us=time_us, unprofiled_steps=9, commit=commit)
    expected = record if is_kept else replace(record, unprofiled_step_us=None, commit=None)
    assert decode_record(json.loads(encode_record(record))) == expected


@pytest.mark.parametrize("number", [float("nan"), float("inf"), float("-inf")])
def test_a_stored_time_that_is_not_finite_becomes_unknown(number):
    message = record_pb2.Record(torch_version="2.3.1", unprofiled_step_us=number, cpu_wait_pct=number)
    assert decode_record(value_of(message.SerializeToString())) == Record(torch_version="2.3.1")


@pytest.mark.parametrize("damage", [{}, {"lives": (2,)}, {"size_bytes": (1 << 60, 1)}, {"pools": (0, 1 << 30)}])
def test_the_first_blocks_come_back_unless_they_are_impossible(damage):
    blocks = FirstBlocks(
        size_bytes=(512, 1 << 40), lives=(2, 0), pools=(0, 1), of_state=(True, False), private_pools=(1,), emptied=(1,)
    )
    record = replace(FULL_RECORD, first_blocks=replace(blocks, **damage), sample_shape=(3, 224, 224))
    expected = replace(record, first_blocks=None) if damage else record
    assert decode_record(json.loads(encode_record(record))) == expected


def test_the_text_has_no_backslash_for_kineto_to_corrupt():
    assert "\\" not in encode_record(replace(FULL_RECORD, host='C:\\"é"\n'))


def test_fields_of_a_later_release_are_skipped():
    field_99_with_value_7 = b"\x98\x06\x07"
    assert decode_record(value_of(PAYLOAD + field_99_with_value_7)) == FULL_RECORD


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("text", "no version"),
        ({"v": True, "pb": ""}, "no version"),
        ({"v": 2, "pb": ""}, "version 2 .* upgrade"),
        ({"v": 1}, "no torch version"),
        ({"v": 1, "pb": 5}, "damaged"),
        ({"v": 1, "pb": "not base64 é"}, "damaged"),
        (value_of(PAYLOAD[:40]), "damaged"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(value, cause):
    with pytest.raises(InputError, match=cause):
        decode_record(value)


@pytest.mark.parametrize(
    "change",
    [
        {"ready_order": (0, 9)},
        {"buckets": ((0,), (0,))},
        {"buckets": ((),)},
        {"bucket_cap_mb": -1.0},
        {"parameters": (RecordedParameter(name="w", tensor=Tensor((1 << 40, 1 << 40), "float32")),) * 4},
    ],
)
def test_a_record_that_contradicts_itself_is_refused(change):
    record = replace(FULL_RECORD, wrappers=(replace(FULL_RECORD.wrappers[0], **change),))
    with pytest.raises(InputError, match="damaged"):
        decode_record(json.loads(encode_record(record)))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, len(PAYLOAD) - 1), st.binary(max_size=4))
def test_damaged_bytes_give_a_record_or_an_input_error(offset, damage):
    try:
        record = decode_record(value_of(PAYLOAD[:offset] + damage + PAYLOAD[offset + 1 :]))
    except InputError:
        return
    assert decode_record(json.loads(encode_record(record))) == record
