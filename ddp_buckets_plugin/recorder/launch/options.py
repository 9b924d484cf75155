"""The launcher's options, and the environment variables that carry them to every process of the job."""

import json
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

#: Ten steps to settle, nine to be timed, and one to warm the profiler up.
STEADY_SKIP = 20
#: DeepSpeed's launcher takes only variables with certain prefixes to other hosts, and PYTHON is one of them.
OPTIONS_VARIABLE, SCRATCH_VARIABLE = "PYTHON_DDP_BUCKETS_OPTIONS", "PYTHON_DDP_BUCKETS_SCRATCH"
#: Set by a rank, for its descendants.
RANK_VARIABLE = "DDP_BUCKETS_INSIDE_RANK"


class LaunchOptions(NamedTuple):
    logdir: str
    #: None for steady steps, or early ones if the job ends sooner.
    skip: int | None
    steps: int
    #: The host memory that profiling may take on each rank.
    budget_bytes: int
    with_stack: bool
    profile_memory: bool
    watch_startup: bool
    #: Steps from one steady window to the next. None for only one.
    every: int | None
    keeps_history: bool


def job_environment(options: LaunchOptions, scratch: Path) -> dict[str, str]:
    """Return our environment, changed so that every Python process in it runs ``boot/sitecustomize.py``."""
    environment = {name: value for name, value in os.environ.items() if name != RANK_VARIABLE}
    boot = str(Path(__file__).absolute().with_name("boot"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
    # Quoted, since launchers paste the value into a remote shell's command line.
    environment[OPTIONS_VARIABLE] = quote(json.dumps(options._asdict()))
    environment[SCRATCH_VARIABLE] = str(scratch)
    return environment


def inherited_options() -> tuple[LaunchOptions, Path]:
    """Return the options and the launcher's scratch folder, which does not exist on another host."""
    return LaunchOptions(**json.loads(unquote(os.environ[OPTIONS_VARIABLE]))), Path(os.environ[SCRATCH_VARIABLE])
