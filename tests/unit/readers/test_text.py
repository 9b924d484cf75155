import pytest

from ddp_buckets_plugin.readers.text import decode_text

TEXT = "first é line\n  second: 2\nthird"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_are_recognised(encoding):
    assert decode_text(TEXT.encode(encoding)) == TEXT


@pytest.mark.parametrize("ending", ["\r\n", "\r", "\r\r\n"])
def test_line_endings_become_newlines(ending):
    assert decode_text(TEXT.replace("\n", ending).encode()) == TEXT


@pytest.mark.parametrize(
    "prefix",
    [
        *("0: ", " 12: ", "node-1: ", "[rank0]: ", "[default3]:", "[1,0]<stdout>:", "> ", "2026-01-05T10:00:00.123Z "),
        *("[pod/trainer-0/main] ", "(RayTrainWorker pid=812, ip=10.0.0.7) "),
    ],
)
def test_a_prefix_on_every_line_is_removed(prefix):
    assert decode_text("\n".join(prefix + line for line in TEXT.split("\n")).encode()) == TEXT


def test_interleaved_tasks_are_put_back_together():
    assert decode_text(b"0: a\n1: x\n0: b\n1:\n1: y\n0: c") == "a\nb\nc\nx\n\ny"


def test_lines_of_keys_and_values_keep_their_keys():
    text = "backend: nccl\nranks: 2\nsize: 1024"
    assert decode_text(text.encode()) == text


def test_fences_and_terminal_escapes_are_dropped():
    assert decode_text(b"```console\n\x1b]0;title\x07\x1b[1;32mused\x1b[0m\xc2\xa05\n```").strip() == "used 5"
