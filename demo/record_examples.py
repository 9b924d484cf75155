"""Record the example runs that ``ddp-buckets demo`` opens, and take this machine's name and paths out of them.

python demo/record_examples.py [NAME ...]

Use a quiet machine. The probe's own run, link-probe, comes with slow-link.
The slow link is a rate-limited loopback in a private network namespace: Linux, root and iproute2.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from ddp_buckets_plugin.records.codec import decode_record, encode_record

DEMO = Path(__file__).resolve().parent
EXAMPLES = DEMO.parent / "ddp_buckets_plugin" / "examples"
HOST = "example-host"

LINK_NOTE = "A real run over a loopback that was limited to 1 Gbit/s, which both directions share."
HANG_NOTE = "A real run, in which one rank was given a batch of NaN in step 27."
PAPER_NOTE = (
    "No GPU ran. Operators, collectives and tensors are torch's own; times and the contexts' sizes are made up."
)
#: For scripts that do not label their own traces.
LABELS = {"hang": HANG_NOTE, "extra-context-simulated": PAPER_NOTE}
#: What the command of a run is put behind.
PREFIXES = {
    "slow-link": [str(DEMO.parent / "scripts" / "slow-link"), "1gbit"],
    "extra-context-simulated": [
        str(DEMO.parent / "scripts" / "paper-gpu"),
        "--mib=11264",
        "--slowdown=3",
        "--link-gbytes=5",
    ],
}

#: The number of ranks, and the script with its arguments.
RUNS = {
    "vgg16": (2, ["train_vgg16.py", "--steps", "4"]),
    "vgg16-cap25-views": (2, ["train_vgg16.py", "--steps", "4", "--bucket-cap-mb", "25", "--bucket-views"]),
    "rebuild": (2, ["train_rebuild.py", "--steps", "6"]),
    "rewrapped": (2, ["train_rebuild.py", "--steps", "5", "--rewrap"]),
    "straggler": (4, ["train_straggler.py", "--steps", "10"]),
    "slow-link": (2, ["train_slow_link.py", "--steps", "5", "--simulated", LINK_NOTE]),
    "uneven-split": (2, ["train_uneven_split.py", "--steps", "6"]),
    "unsynced": (2, ["train_unsynced.py", "--steps", "4"]),
    "fsdp2": (2, ["train_fsdp2.py", "--steps", "3"]),
    "hang": (4, ["train_hang.py"]),
    "drift": (2, ["train_drift.py"]),
    "extra-context-simulated": (2, ["train_extra_context.py", "--steps", "4"]),
}
#: These scripts have no profiler of their own.
LAUNCHED = ("train_hang.py", "train_drift.py")


def torchrun(ranks: int, arguments: list[str], logdir: Path, prefix: list[str]) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if arguments[0] in LAUNCHED:
        launcher = [sys.executable, "-m", "ddp_buckets_plugin", "run", "--logdir", str(logdir), "--steps", "3", "--"]
        subprocess.run([*launcher, *command, *arguments], check=False, cwd=DEMO, env=environment)
        return
    command += [*arguments, "--logdir", str(logdir)]
    subprocess.run([*prefix, *command], check=True, cwd=DEMO, env=environment)


def scrub_trace(text: str, name: str) -> str:
    """Edit the text rather than parse and dump it, so that the examples keep the profiler's own layout."""

    def scrub_record(match: re.Match[str]) -> str:
        return match[1] + encode_record(replace(decode_record(json.loads(match[2])), host=HOST))

    text = re.sub(r'("traceName":\s*)"[^"]*"', rf'\1"{name}"', text)
    text = re.sub(r'("ddp_buckets":\s*)(\{[^}]*\})', scrub_record, text)
    return scrub_host(text)


def scrub_host(text: str) -> str:
    return text.replace(json.dumps(socket.gethostname()), json.dumps(HOST))


def labelled(text: str, label: str | None) -> str:
    return text.replace("{", f'{{\n  "ddp_buckets_simulated": {json.dumps(label)},', 1) if label else text


def bundle(recorded: Path, example: Path, label: str | None = None) -> None:
    shutil.rmtree(example, ignore_errors=True)
    example.mkdir(parents=True)
    for path in sorted(recorded.iterdir()):
        if path.name.endswith(".pt.trace.json.gz"):
            name = path.name.removeprefix("link-probe.").partition(".")[0] + ".pt.trace.json"
            text = labelled(scrub_trace(gzip.decompress(path.read_bytes()).decode(), name), label)
            (example / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
        elif path.suffix == ".history":
            shutil.copy(path, example / f"{path.name.partition('.')[0]}.history")
        elif path.is_file():  # The record of the ending, or the probe's result without the folder of its own traces.
            (example / path.name).write_text(scrub_host(path.read_text()))


def record_example(name: str) -> None:
    ranks, arguments = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        torchrun(ranks, arguments, Path(folder), PREFIXES.get(name, []))
        if name == "slow-link":
            torchrun(ranks, ["-m", "ddp_buckets_plugin.probe", "--max-mib", "32"], Path(folder), PREFIXES[name])
            bundle(Path(folder, "link-probe"), EXAMPLES / "link-probe", LINK_NOTE)
        bundle(Path(folder), EXAMPLES / name, LABELS.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RUNS)} (default: all)")
    names = parser.parse_args().names or list(RUNS)
    if unknown := sorted(set(names) - set(RUNS)):
        parser.error(f"there is no example called {', '.join(unknown)}")
    for name in names:
        record_example(name)


if __name__ == "__main__":
    main()
