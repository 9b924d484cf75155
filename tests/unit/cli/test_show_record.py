import gzip
import json
from pathlib import Path

import pytest

import ddp_buckets_plugin
from ddp_buckets_plugin.cli.main import main

TRACE = Path(ddp_buckets_plugin.__file__).with_name("examples") / "vgg16-cap25-views" / "rank1.pt.trace.json.gz"


def test_it_prints_the_record_as_json(capsys):
    assert main(["show-record", str(TRACE)]) == 0
    (wrapper,) = json.loads(capsys.readouterr().out)["wrappers"]
    assert (wrapper["bucket_cap_mb"], wrapper["gradient_as_bucket_view"], len(wrapper["buckets"])) == (25, True, 5)
    assert wrapper["parameters"][0]["name"] == "features.0.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"ddp_buckets"', '"other"'), "has no record. Call"),
        (lambda text: text.replace('"v": 1', '"v": 9'), "version 9"),
        (lambda text: "a note", "is not a PyTorch profiler trace"),
    ],
)
def test_a_file_without_a_usable_record_is_named_with_the_cause(tmp_path, capsys, change, cause):
    path = tmp_path / "file.json"
    path.write_text(change(gzip.decompress(TRACE.read_bytes()).decode()))
    assert main(["show-record", str(path)]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert "file.json" in message


def test_a_folder_is_refused(tmp_path, capsys):
    assert main(["show-record", str(tmp_path)]) == 2
    assert "Name one trace file" in capsys.readouterr().err
