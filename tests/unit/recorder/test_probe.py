import pytest

from ddp_buckets_plugin.readers.link_tests import ProbeResults, ProbeTiming
from ddp_buckets_plugin.recorder.probe_command import main
from ddp_buckets_plugin.recorder.probe_table import format_results


def timing(operation, contents, time_us, spread_us=10):
    return ProbeTiming(
        operation=operation,
        contents=contents,
        size_bytes=10_000_000,
        time_us=time_us,
        fastest_us=time_us - spread_us,
        slowest_us=time_us + spread_us,
        first_us=50_000,
    )


def table(*timings):
    return format_results(ProbeResults(backend="gloo", world_size=4, timings=timings))


def test_the_table_has_both_bandwidths():
    lines = table(timing("all_reduce", "random", 10_000)).splitlines()

    assert " ".join(lines[2].split()) == "9.5 MiB 50.0 ms 10.0 ms 10.0 ms 10.0 ms 1.0 GB/s 1.5 GB/s"
    assert lines[-1] == "gloo all-reduce on 4 ranks: a bus bandwidth of 1.5 GB/s (12 Gbit/s) at 9.5 MiB."


@pytest.mark.parametrize(("spread_us", "verdict"), [(10, "do not show its cause"), (3000, "no clear difference")])
def test_contents_differ_only_if_their_timings_do_not_overlap(spread_us, verdict):
    text = table(timing("send_recv", "random", 10_000, spread_us), timing("send_recv", "untouched", 5000, spread_us))

    assert "With untouched memory: 2.00 times the speed of random data" in text
    assert verdict in text


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "at least two ranks"), (["--rounds", "0"], "--rounds"), (["--max-mib", "nan"], "--max-mib")],
)
def test_bad_usage_is_explained_and_writes_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("WORLD_SIZE", raising=False)

    assert main(["--logdir", str(tmp_path / "probe"), *options]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
