"""Mend the invalid JSON that Kineto writes. Valid JSON comes back unchanged."""

import re

# The repeats are bounded because the regex engine keeps a frame for each round.
_ESCAPE = rb'\\(?:["\\/bfnrt]|u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}))'
_PLAIN = rb'[^"\\\x00-\x1f]*'
_STRING = rb'"%b(?:%b%b){0,4096}"' % (_PLAIN, _ESCAPE, _PLAIN)
_CLOSES = rb"\s*,?\s*[}\]]\s*(?:[,}\]]|\Z)"
_NUMBER = rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?"
_SOUND = re.compile(
    rb"(?:%b){0,512}"
    % b"|".join(
        [
            rb':\s*%b(?=\s*,\s*"|%b)' % (_STRING, _CLOSES),
            rb"%b(?=\s*[:,]|%b)" % (_STRING, _CLOSES),
            rb"(?:%b|true|false|null)(?=\s*[,}\]])" % _NUMBER,
            rb':(?!\s*[",}])',
            rb",(?!\s*[,}\]])",
            rb"[ \t\r\n{}\[\]]+",
        ]
    )
)
_BARE_VALUE = re.compile(rb'[^"{}\[\],:]+')
_VALUE_START = re.compile(rb':\s*"')
# Where a string with bare quotes ends. A name may quote a whole dictionary, so only an event's own keys end one.
_NAME_END = re.compile(rb'"(?=\s*,\s*"(?:pid|tid|ts|dur|cat|ph|args|s|id|bp|totalGlobalMem)"\s*:|%b)' % _CLOSES)
_VALUE_END = re.compile(rb'"(?=\s*,\s*"[^"\n]{1,80}"\s*:|%b)' % _CLOSES)
_ITEM_END = re.compile(rb'"(?=\s*,\s*"|\s*:|%b)' % _CLOSES)
_HARMLESS = bytes.maketrans(bytes(range(32)) + b"\\", b" " * 32 + b"/")


def mend(text: bytes) -> bytes:
    """Mend one whole object: bad strings are escaped, bad or missing values become null, spare commas go."""
    text = text.decode(errors="replace").encode()
    mended, position = bytearray(), 0
    while position < len(text):
        sound = _SOUND.match(text, position)
        piece, position = (sound[0], sound.end()) if sound and sound[0] else _mend_token(text, position)
        mended += piece
    return bytes(mended)


def _mend_token(text: bytes, position: int) -> tuple[bytes, int]:
    """Return what stands in for the fault at ``position``, and where the text goes on."""
    if value := _VALUE_START.match(text, position):
        is_name = text.endswith(b'"name"', 0, position)
        string, end = _mend_string(text, value.end(), _NAME_END if is_name else _VALUE_END)
        return b":" + string, end
    if text.startswith(b'"', position):
        return _mend_string(text, position + 1, _ITEM_END)
    if bare := _BARE_VALUE.match(text, position):
        return b"null", bare.end()
    return (b":null" if text.startswith(b":", position) else b""), position + 1


def _mend_string(text: bytes, start: int, ending: re.Pattern[bytes]) -> tuple[bytes, int]:
    end = ending.search(text, start)
    if end is None:
        return b'"', len(text)
    # In a string with one bad escape, the good-looking ones are path separators too.
    content = text[start : end.start()].translate(_HARMLESS).replace(b'"', b'\\"')
    return b'"%b"' % content, end.end()
