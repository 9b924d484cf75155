import json
import re

import msgspec
import pytest

from ddp_buckets_plugin.render.safe_text import encode_json
from tests.support.run_reports import HOSTILE_NAMES


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_a_name_survives_strict_parsers_and_cannot_act_on_a_terminal(name):
    body = encode_json({name: [name]})

    expected = name.replace("\udc80", "\\udc80")
    assert msgspec.json.decode(body) == json.loads(body) == {expected: [expected]}
    assert not re.search("[\x00-\x1f\x7f-\x9f\u202e]", body.decode())


def test_a_number_that_json_lacks_is_null_beside_a_surrogate_too():
    assert json.loads(encode_json(["\udc80", float("nan")]))[1] is None
