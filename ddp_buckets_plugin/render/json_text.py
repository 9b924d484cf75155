"""JSON that every parser takes and that is safe to print."""

import json
import re

import msgspec

#: What JSON leaves unescaped although a terminal acts on it: DEL, C1 codes, line separators, direction overrides.
_ACTIVE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode_json(value: object) -> bytes:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:
        # A file name that is not UTF-8 holds lone surrogates, which strict parsers refuse even when escaped.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        spelled = _SURROGATE.sub(lambda match: f"\\\\u{ord(match[0]):04x}", text)
        body = msgspec.json.encode(json.loads(spelled))
    return _ACTIVE.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), body)
