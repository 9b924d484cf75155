import random
from pathlib import Path

import msgspec
import pytest

from ddp_buckets_plugin.loading import histories
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.history_format import MAGIC, Part, Value, step_word, text_words, value_word
from ddp_buckets_plugin.recorder.history.file import HistoryFile
from ddp_buckets_plugin.recorder.history.schedule import is_kept
from tests.support.histories import findings_of, report_on, write_job

FIXTURE = Path(__file__).parents[2] / "fixtures" / "histories" / "v1"


def job_with_stalls(folder, seed=0):
    return write_job(
        folder,
        700,
        ranks=1,
        extra_ms=lambda _, step: {Part.BETWEEN: 900 * (step % 37 == 0), Part.FORWARD: 70 * (step > 400)},
        values=lambda _, step: [(Value.HOST, 10**9 + step % 90), (Value.WEIGHTS, step)],
        seed=seed,
    )


def with_floats_as(convert, value):
    return msgspec.json.Decoder(float_hook=lambda text: convert(float(text))).decode(msgspec.json.encode(value))


def test_a_growing_history_is_read_once_and_gives_what_the_whole_file_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BUCKETS_CACHE", str(tmp_path / "cache"))
    (file,) = job_with_stalls(tmp_path / "job").iterdir()
    whole, expected = file.read_bytes(), report_on(file.parent).history
    read, sizes = histories.read_words, []
    monkeypatch.setattr(histories, "read_words", lambda data, *rest: sizes.append(len(data)) or read(data, *rest))

    cuts = sorted([50, *random.Random(0).sample(range(200, len(whole)), 12), len(whole)])
    for cut in cuts:
        file.write_bytes(whole[:cut])
        history = load_run(str(file.parent), LoadOptions()).report.history

    assert with_floats_as(float, history) == with_floats_as(lambda one: pytest.approx(one, 1e-4, 0.5), expected)
    assert sum(sizes) <= len(whole) + 8 * len(cuts)


def test_a_history_that_is_replaced_is_read_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BUCKETS_CACHE", str(tmp_path / "cache"))
    (file,) = write_job(tmp_path / "job", 100, ranks=1).iterdir()
    load_run(str(file.parent), LoadOptions())
    (other,) = job_with_stalls(tmp_path / "other", seed=1).iterdir()
    file.write_bytes(other.read_bytes())

    assert load_run(str(file.parent), LoadOptions()).report.history == report_on(other.parent).history


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:7] + b"\x09" + data[8:], "version 9"),
        (lambda data: data[:800] + bytes(64) + data[864:], "has a hole"),
        (lambda data: data + value_word(Value.STEP, 3), "out of order"),
        (lambda data: data + value_word(Value.STEP, 1 << 50), "out of order"),
        (lambda data: data[:16] + data[24:], "description"),
        (lambda data: data + text_words({"rank": "first"}), "description"),
        (lambda data: data + text_words({"rank": -1}), "description"),
    ],
)
def test_a_damaged_history_costs_one_file(tmp_path, damage, cause):
    file = write_job(tmp_path, 200, ranks=3) / "rank1.0.history"
    file.write_bytes(damage(file.read_bytes()))

    report = report_on(tmp_path)

    ((id, name, message),) = map(msgspec.structs.astuple, report.problems)
    assert (id, name, report.history.rank_count) == ("unreadable", file.name, 2)
    assert file.name in message
    assert cause in message


def test_a_kind_of_value_from_a_later_release_is_skipped(tmp_path):
    file = write_job(tmp_path, 50, ranks=1) / "rank0.0.history"
    expected = report_on(tmp_path).history
    file.write_bytes(file.read_bytes() + bytes([250]) + MAGIC[:7])

    assert report_on(tmp_path).history == expected


def test_version_1_opens_whole():
    """Two gloo ranks of `long_job.py` with all of its faults."""
    report = report_on(FIXTURE)

    assert {"unsynced-gradients", "unsynced-buffers", "same-data", "repeated-epoch"} <= set(findings_of(report))
    assert (report.sync.parting.first, report.sync.parting.step) == ("learning_rates", 41)
    assert (report.history.last_step, report.history.unsynced_buffers.names) == (63, ("codes",))


def test_each_doubling_of_a_very_long_job_adds_the_same_number_of_steps():
    kept = [sum(map(is_kept, range(start, 2 * start, 1024))) * 1024 for start in (1 << 19, 1 << 20, 1 << 24)]

    assert kept == [1 << 19] * 3


def test_the_history_of_a_process_without_a_rank_is_read(tmp_path):
    file = HistoryFile("alone.history", lambda: tmp_path, pytest.fail)
    file.describe({"rank": None, "world_size": 1, "pid": 7, "started_s": 1e9, "job": 1})
    file.close()
    with (tmp_path / "alone.history").open("ab") as written:
        written.write(step_word(0, [1e3] * len(Part)) * 20)

    report = report_on(tmp_path)

    assert (report.problems, report.history.last_step) == ((), 19)
