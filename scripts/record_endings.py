"""Record the jobs of ``tests/fixtures/endings`` that it lacks. Run it as ``python -m scripts.record_endings``.

Each keeps the launcher's record, the log and NCCL's dumps in a folder each. The record is a stored format, so a job
that is there is never recorded again.
"""

import gzip
import re
import tempfile
from pathlib import Path

from tests.support import paper_gpu
from tests.support.failures import run_failing_job
from tests.support.warm_python import warm_python

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "endings"
#: By fault and backend: the ranks, and the one at fault.
JOBS = {
    ("batch_fewer", "nccl"): (2, 0),
    ("lone_forward", "nccl"): (2, 1),
    ("stuck", "nccl"): (3, 1),
    ("unused", "nccl"): (2, 1),
    ("skipped_backward", "gloo"): (3, 0),
    ("lone_call", "gloo"): (2, 0),
    ("other_size", "gloo"): (3, 2),
    ("buried", "gloo"): (2, 0),
    ("killed", "gloo"): (3, 1),
}
_FOLDERS = re.compile(rb"/[\w./-]*?/(?=lib/python|tests/support|ddp_buckets_plugin/|bin/|run\b)")


def without_paths(data: bytes) -> bytes:
    """A pickle gives each text's length, so a path keeps its own."""
    return _FOLDERS.sub(lambda found: b"/" + b"x" * (len(found[0]) - 2) + b"/", data)


def record(fault: str, backend: str, python: list[str], fixture: Path) -> None:
    ranks, culprit = JOBS[fault, backend]
    with tempfile.TemporaryDirectory() as name:
        folder, arguments = Path(name), [fault, "--culprit", culprit, "--timeout-s", 8]
        run_failing_job(folder, python, ranks, arguments, backend == "nccl", ["--skip", "1000"])
        files = {"log/job.log.gz": gzip.compress(without_paths((folder / "job.log").read_bytes()), mtime=0)}
        for path in (folder / "run").iterdir():
            files[f"{'launcher' if path.suffix == '.json' else 'dumps'}/{path.name}"] = without_paths(path.read_bytes())
    for name, data in files.items():
        (fixture / name).parent.mkdir(parents=True, exist_ok=True)
        (fixture / name).write_bytes(data)


def main() -> None:
    with warm_python({}) as on_cpu, warm_python(paper_gpu.preloading()) as on_gpus:
        for fault, backend in JOBS:
            if not (fixture := FIXTURES / f"{fault}-{backend}").exists():
                record(fault, backend, on_gpus if backend == "nccl" else on_cpu, fixture)


if __name__ == "__main__":
    main()
