import json
import os
import subprocess
import sys

import pytest

from ddp_buckets_plugin.cli import report
from ddp_buckets_plugin.cli.main import COMMANDS
from tests.support.command_line import COMMAND, ddp_buckets
from tests.support.nccl_traces import write_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "é日本"
    write_run(folder)
    return folder


def test_help_lists_every_command_with_a_summary():
    lines = [line.split() for line in ddp_buckets("--help").stdout.splitlines()]

    assert [words[0] for words in lines if words and words[0] in COMMANDS] == list(COMMANDS)


def test_version():
    status, stdout, _ = ddp_buckets("--version")

    assert (status, stdout.split()[0], stdout.count(".")) == (0, "ddp-buckets", 2)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "nonsense",
        "report",
        "report . --json --markdown",
        "report . --csv kernels",
        "report . --mark",
        *(f"report . --bucket-cap-mb={value}" for value in ("nan", "inf", "-1", "1e400", "many")),
        "report . --link-gbit 0",
        "report . --window 1.5",
        "report . --jobs 0",
        "report . --max-trace-gib 0",
    ],
)
def test_bad_usage_is_status_2_on_stderr(words):
    status, stdout, stderr = ddp_buckets(*words.split())

    assert (status, stdout) == (2, "")
    assert stderr.startswith("usage:")


def test_an_error_names_its_input_harmlessly(tmp_path):
    status, stdout, stderr = ddp_buckets("report", tmp_path / "\x1b[2Jgone")

    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert "\\x1b[2Jgone" in stderr


@pytest.mark.parametrize(("error", "status", "traceback"), [(KeyboardInterrupt, 130, False), (KeyError, 2, True)])
def test_an_interruption_or_a_fault_of_ours_is_not_a_failed_check(monkeypatch, error, status, traceback):
    def fail(*_):
        raise error

    monkeypatch.setattr(report, "load_report", fail)

    finished = ddp_buckets("report", ".")

    assert (finished.status, "Traceback" in finished.stderr) == (status, traceback)


@pytest.mark.parametrize(("words", "status"), [("report", 0), ("report --json", 0), ("check --fail-on info", 1)])
def test_a_closed_pipe_is_silent_and_keeps_the_status(run, words, status):
    reader, writer = os.pipe()
    os.close(reader)

    process = subprocess.run([*COMMAND, *words.split(), run], stdout=writer, stderr=subprocess.PIPE)

    os.close(writer)
    assert (process.returncode, process.stderr) == (status, b"")


def with_closed(redirection, *words):
    return subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *words], capture_output=True)


@pytest.mark.parametrize(("words", "status"), [("report", 0), ("report --json", 0), ("check --fail-on info", 1)])
def test_a_closed_stdout_is_silent_and_keeps_the_status(run, words, status):
    process = with_closed(">&-", *words.split(), run)

    assert (process.returncode, process.stderr) == (status, b"")


def test_a_closed_stderr_leaves_only_results_on_stdout(run):
    done, failed = (with_closed("2>&-", "report", logdir, "--json") for logdir in (run, run / "absent"))

    assert (done.returncode, json.loads(done.stdout)["schema"]) == (0, 2)
    assert (failed.returncode, failed.stdout) == (2, b"")


def test_an_ascii_terminal_gets_substitutes(run):
    process = subprocess.run(
        [*COMMAND, "report", run], capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )

    text = process.stdout.decode("ascii")
    assert (process.returncode, text.splitlines()[:2]) == (0, ["Run ???", "-" * len(text.splitlines()[1])])


def test_a_report_from_the_cache_needs_no_numpy(run):
    script = "import sys; from ddp_buckets_plugin.cli.main import main; sys.exit(main() or 'numpy' in sys.modules)"

    runs = [subprocess.run([sys.executable, "-c", script, "report", run], capture_output=True) for _ in range(2)]

    assert runs[1].returncode == 0


def test_json_is_utf8_in_any_locale_and_needs_no_heavy_module(run):
    script = (
        "import os, sys; from ddp_buckets_plugin.cli.main import main; assert 'numpy' not in sys.modules; main();"
        "print(os.environ['OPENBLAS_NUM_THREADS'], *sys.modules, file=sys.stderr)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}

    process = subprocess.run(
        [sys.executable, "-c", script, "report", run, "--json"],
        capture_output=True,
        env={**environment, "PYTHONIOENCODING": "ascii"},
    )

    threads, *modules = process.stderr.decode().split()
    assert json.loads(process.stdout)["runs"][0]["name"] == "é日本"
    assert threads == "1"
    assert not {"rich", "tensorboard", "torch", "fsspec", "google.protobuf", "ddp_buckets_plugin.cli.plan"} & set(
        modules
    )
