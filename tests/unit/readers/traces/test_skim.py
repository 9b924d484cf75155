"""Skimming must give exactly what decoding gives."""

import gzip
import random
import re

import pytest

from ddp_buckets_plugin.readers.traces import document, reader, skim
from tests.support.kineto import kineto_text
from tests.support.nccl_traces import Job, build_traces
from tests.support.shared import DATA, needs_shared
from tests.support.traces import figures, read_data

DOCUMENT = build_traces(Job(steps=4, profile_memory=True))[0]
TEXT = kineto_text(DOCUMENT)


def both_ways(data, block_bytes=4096):
    """Return the decoded trace, the skimmed one, and how many operators were skimmed."""
    counts, take = [], skim.Skimmer.take

    def counting(self, text):
        taken = take(self, text)
        counts.append(len(taken[0].skimmed.head) if taken and taken[0].skimmed else 0)
        return taken

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block_bytes)
        patch.setattr(document, "SKIM_AFTER_BYTES", 1 << 60)
        decoded = read_data(data)
        patch.setattr(document, "SKIM_AFTER_BYTES", 1)
        patch.setattr(skim.Skimmer, "take", counting)
        return decoded, read_data(data), sum(counts)


def late(old, new):
    """Change the text only after the part from which the template is learnt."""
    assert old in TEXT[20_000:]
    return TEXT[:20_000] + TEXT[20_000:].replace(old, new)


FORMS = {
    "one key per line": TEXT,
    "several keys per line": kineto_text(DOCUMENT, key_per_line=False),
    "CRLF": TEXT.replace(b"\n", b"\r\n"),
    "header after the events": kineto_text({"traceEvents": None} | DOCUMENT),
    "cut short": TEXT[:-20_000],
    "a long name": late(b"aten::copy_", b"aten::" + b"x" * 300),
    "braces in a name": late(b"aten::copy_", b"aten::{}"),
    "a long name of a kernel, with braces": late(b"ampere_sgemm", b"{lambda()#1}" * 30),
    "a kernel's name past the longest head": late(b"ampere_sgemm", b"x" * 2600),
    "a bare word in a kernel's args": TEXT.replace(b'"device":', b'"rate": inf, "device":').replace(b"inf", b"1", 20),
    "a correlation as text": TEXT[:20_000] + re.sub(rb'("correlation": )(\d*7)\b', rb'\1"\2"', TEXT[20_000:]),
    "a correlation of ten digits": TEXT.replace(b'"correlation": ', b'"correlation": 12345678'),
    "a key after the correlation": TEXT[:20_000] + re.sub(rb'("correlation": \d+)', rb'\1, "n": 7', TEXT[20_000:]),
    "a brace right after the correlation": TEXT[:20_000] + re.sub(rb"(\d)\n    \}", rb"\g<1>00000}", TEXT[20_000:]),
    "an object in args": late(b'"device":', b'"more": {"a": 1}, "device":'),
    "a closing brace in args": late(b'"Input type"', b'"note": "}", "Input type"'),
    "bare quotes": late(b"aten::_foreach_add_", b'a "b" c'),
    "a duration of minutes": late(b'"dur": 2.000', b'"dur": 123456789.000'),
    "a duration of seconds": late(b'"dur": 2.000', b'"dur": 12345678.912'),
    "fewer decimals": late(b'"dur": 6.000', b'"dur": 6.5'),
    "a negative duration": late(b'"dur": 6.000', b'"dur": -6.000'),
    "a time of another width": late(b'"ts": 400005002', b'"ts": 1400005002'),
    "an event in another layout": late(
        b'"ac2g"\n  },', b'"ac2g"\n  },{"name": "aten::zero_", "cat": "cpu_op", "ts": 3e12, "dur": 1},'
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_skimming_equals_decoding(form):
    decoded, skimmed, count = both_ways(FORMS[form])

    assert (figures(skimmed), skimmed.problems) == (figures(decoded), decoded.problems)
    assert count >= 30


@pytest.mark.parametrize("seed", range(12))
def test_a_stretch_of_zeros_is_never_passed_over(seed):
    start = random.Random(seed).randrange(20_000, len(TEXT) - 20_000)

    for trace in both_ways(TEXT[:start] + bytes(4096) + TEXT[start + 4096 :])[:2]:
        assert not trace.complete
        assert trace.problems[0].id in ("corrupt", "truncated")


def test_heads_past_the_tables_size_are_decoded(monkeypatch):
    *_, unlimited_count = both_ways(TEXT)
    monkeypatch.setattr(skim, "_MAX_HEADS", 2)
    decoded, skimmed, count = both_ways(TEXT)

    assert figures(skimmed) == figures(decoded)
    assert 0 < count < unlimited_count


def test_a_changed_digit_or_letter_anywhere_reads_the_same_both_ways():
    rng, text = random.Random(0), TEXT[:30_000]
    for _ in range(40):
        changed = bytearray(text)
        for position in rng.sample(range(4096, len(text)), 30):
            if changed[position] in b"123456789":
                changed[position] = rng.choice(b"123456789")
            elif changed[position] in b"bcgkmoxy":
                changed[position] = rng.choice(b"bcgkmoxy")
        decoded, skimmed, _ = both_ways(bytes(changed))

        assert figures(skimmed) == figures(decoded)


@needs_shared
@pytest.mark.parametrize(
    "folder", ["traces/ddp-resnet50-a100-ws2", "traces/ddp-resnet18-bf16-mi300x-ws8", "ddp/resnet50_stack"]
)
def test_skimming_equals_decoding_on_real_traces(folder):
    text = gzip.decompress(min((DATA / folder).glob("*.gz")).read_bytes())
    decoded, skimmed, count = both_ways(text, 1 << 16)

    assert figures(skimmed) == figures(decoded)
    assert count > 0.9 * text.count(b'"cpu_op"')
