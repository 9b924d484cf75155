"""What ``ddp-buckets run`` costs a rank with its default flags: host memory, and time lost to its windows."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET_MIB, TARGET_SHARE = 1024, 0.25
MODELS = {"small": "400 small layers, 8 passes a step", "llama": "A 16-layer Llama, 4 passes a step"}


def run_job(model: str, launchers_python: str | None) -> tuple[float, float, str]:
    """Return the peak in MiB, the lost seconds, and the steps in the trace."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [launchers_python, "-m", "ddp_buckets_plugin", "run", "--logdir", "logs", "--"]
        job = [sys.executable, Path(__file__).with_name("launcher_job.py"), model]
        words = [str(word) for word in (launcher + job if launchers_python else job)]
        result = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
    figures, steps = json.loads(result.stdout), re.findall(r"wrote a trace of (.*) to", result.stderr)
    return figures["peak_mib"], figures["lost_s"], ", ".join(steps) or "none"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launcher", description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", help="a Python that has another release, to compare with")
    against = parser.parse_args().against
    print("| Job | Launcher | Trace | More host memory | Time lost |\n|---|---|---|---|---|")
    is_met = True
    for model, title in MODELS.items():
        bare_mib, noise_s, _ = run_job(model, None)
        print(f"| {title} | None | | | {noise_s:.1f} s |", flush=True)
        peak_mib, lost_s, steps = run_job(model, sys.executable)
        print(f"| | This | {steps} | {peak_mib - bare_mib:,.0f} MiB | {lost_s:.1f} s |", flush=True)
        is_met &= peak_mib - bare_mib <= TARGET_MIB and steps != "none"
        if against:
            peak_mib, other_s, steps = run_job(model, against)
            ratio = f"{other_s / lost_s:.1f} times as much"
            print(f"| | The other | {steps} | {peak_mib - bare_mib:,.0f} MiB | {other_s:.1f} s, {ratio} |", flush=True)
            is_met &= lost_s <= TARGET_SHARE * other_s
    print(
        f"\nTargets: {TARGET_MIB:,} MiB, and {TARGET_SHARE:.0%} of the other's time. {'Met' if is_met else 'Not met'}."
    )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
