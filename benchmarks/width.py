"""Every command and route, cold and warm, at a usual size and at ten times it. Run as ``python -m benchmarks.width``.

Each dimension grows by itself. The figures are CPU seconds: of a whole process for a command, and of this process and
its workers for a route. The inputs are made-up GPU jobs, with a seed of their own.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
from werkzeug.test import EnvironBuilder

from benchmarks.measuring import Figure, at_most, measure, median
from ddp_buckets_plugin.loading.logdir.files import Logdir
from ddp_buckets_plugin.server.catalog import Catalog
from ddp_buckets_plugin.server.plugin import ROUTES
from ddp_buckets_plugin.server.routes import Routes
from tests.support.nccl_traces import Job, write_run

COMMAND = [sys.executable, "-m", "ddp_buckets_plugin"]
#: The usual size along each dimension, where it is the one that grows; and where it is not.
USUAL = {"runs": 20, "ranks": 64, "steps": 5, "parameters": 100, "windows": 4, "files": 10_000}
SMALL = {"runs": 1, "ranks": 2, "steps": 3, "parameters": 20, "windows": 1, "files": 0}
#: What is linear takes at most ten times as long. The rest allows for noise.
MOST_GROWTH = 12
#: Runs the command from the checkout that its first argument names. The workers take over the search path.
_FROM_CHECKOUT = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from ddp_buckets_plugin.cli.main import main; sys.exit(main())"
)
Costs = dict[str, tuple[float, float]]


def make_logdir(top: Path, seed: int, **changed: int) -> Path:
    size = SMALL | changed
    shapes = tuple((256, 64 + 8 * (number % 32)) for number in range(size["parameters"]))
    for window in range(size["windows"]):
        first_step = 5 + 100 * window
        job = Job(size["ranks"], size["steps"], first_step, shapes, profile_memory=True, jitter=0.01, seed=seed)
        write_run(top / "run0", job, stamp=window)
    for run in range(1, size["runs"]):
        shutil.copytree(top / "run0", top / f"run{run}")
    for number in range(size["files"]):
        file = top / "dataset" / str(number // 1000) / f"{number}.{('jpg', 'txt', 'json', 'bin')[number % 4]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"label": 3}')
    return top


def command_costs(logdir: Path, only: str | None = None) -> Costs:
    run = logdir / "run0"
    commands: dict[str, list[object]] = {
        "report": ["report", logdir],
        "report --html": ["report", run, "--html", logdir.parent / "page.html"],
        "plan": ["plan", run],
        "balance": ["balance", run],
        "compare": ["compare", run, run],
        "check": ["check", run, "--base", run, "--max-throughput-drop", 5],
        "index": ["index", logdir],
    }
    costs = {}
    for name in [only] if only else commands:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (measure([*COMMAND, *commands[name]], {"DDP_BUCKETS_CACHE": cache}).cpu_s for _ in range(2))
        costs[f"`{name}`"] = cold, warm
    return costs


@contextmanager
def serving(logdir: Path) -> Iterator[Callable[[str], float]]:
    """Yield a function that asks for a route as the tab does, and returns what that cost."""

    def cpu_s() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    def ask(route: str) -> float:
        before_s = cpu_s()
        request = EnvironBuilder(query_string="run=run0&base=run0&format=json&thin=1").get_request()
        while (response := routes.respond(route, request)).status_code == 202 or b'"scanning":true' in response.data:
            time.sleep(0.05)
        assert response.status_code == 200, response.data
        return cpu_s() - before_s

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict("os.environ", DDP_BUCKETS_CACHE=cache):
        catalog = Catalog([Logdir(str(logdir))])
        routes = Routes(catalog, str(logdir), object())
        yield ask
        catalog.close()


def route_costs(logdir: Path) -> Costs:
    """A route is cold the first time that it is asked for, after those before it."""
    with serving(logdir) as ask:
        return {f"/{route}": (ask(route), ask(route)) for route in ROUTES if route not in ("index.js", "peer")}


def targets(top: Path, seed: int, released: Path | None) -> Iterator[Figure]:
    def warm_report_s(name: str, **size: int) -> float:
        return command_costs(make_logdir(top / name, seed, **size), "report")["`report`"][1]

    alone_s = warm_report_s("alone")
    yield at_most(
        "Warm `report` beside 100,000 files, against without", warm_report_s("files", files=100_000) / alone_s, 3
    )
    started_s = time.monotonic()
    with serving(top / "files") as ask:
        ask("runs")
        yield at_most("The tab's first list of runs there", 1e3 * (time.monotonic() - started_s), 2000, " ms")
    yield at_most("Warm `report` on 200 runs, against one", warm_report_s("runs", runs=200) / alone_s, 10)
    if released:
        yield many_small_ranks(top, seed, released)


def many_small_ranks(top: Path, seed: int, released: Path) -> Figure:
    """The two checkouts take turns, so that both meet the same load on the machine."""
    report = ["report", make_logdir(top / "ranks", seed, ranks=640), "--no-cache"]
    checkouts = Path(__file__).parents[1], released
    rounds = [[measure([sys.executable, "-c", _FROM_CHECKOUT, one, *report]) for one in checkouts] for _ in range(3)]
    ours_s, theirs_s = (median(costs).cpu_s for costs in zip(*rounds, strict=True))
    label = f"Cold `report` on 640 ranks, {ours_s:.1f} s against the release's {theirs_s:.1f} s"
    return at_most(label, ours_s / theirs_s, 0.33)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimensions", nargs="*", metavar="DIMENSION", help=f"any of {', '.join(USUAL)} and targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--against", type=Path, metavar="DIR", help="a checkout of the release, for the target on ranks"
    )
    args = parser.parse_args()
    if args.against and not (args.against / "ddp_buckets_plugin").is_dir():
        parser.error(f"{args.against} is no checkout of DDP Buckets")
    chosen, is_met = args.dimensions or [*USUAL, "targets"], True
    print("| Dimension | Of | Cold | Warm | Cold, ten times | Warm, ten times |\n|---|---|---|---|---|---|")
    for dimension in (name for name in USUAL if name in chosen):
        both = []
        for size in (USUAL[dimension], 10 * USUAL[dimension]):
            with tempfile.TemporaryDirectory() as top:
                logdir = make_logdir(Path(top, "logs"), args.seed, **{dimension: size})
                both.append(command_costs(logdir) | route_costs(logdir))
        for name, usual in both[0].items():
            large = both[1][name]
            # A route that takes a few milliseconds is all noise.
            is_met &= all(after <= MOST_GROWTH * max(before, 0.02) for before, after in zip(usual, large, strict=True))
            cells = " | ".join(f"{time_s:.2f}" for time_s in (*usual, *large))
            print(f"| {USUAL[dimension]:,} {dimension} | {name} | {cells} |", flush=True)
    if "targets" in chosen:
        with tempfile.TemporaryDirectory() as top:
            for figure in targets(Path(top), args.seed, args.against):
                print(f"{figure.label}: {figure.value} (target {figure.target})", flush=True)
                is_met &= bool(figure.met)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
