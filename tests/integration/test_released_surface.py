"""Whatever a release offered keeps working. The fixtures were printed by the releases themselves."""

import json
import pkgutil
from pathlib import Path

import pytest

from ddp_buckets_plugin import errors
from ddp_buckets_plugin.cli.demo import EXAMPLES
from tests.support.command_line import ddp_buckets
from tests.support.logdirs import Job
from tests.support.surface import surface
from tests.support.tensorboard import ask, ask_json, running_tensorboard

RELEASES = sorted((Path(__file__).parents[1] / "fixtures" / "surface").glob("*.json"))
RUN = {"run": "slow-link"}
#: Each route with the parameters that it needs, and for each further parameter a value that changes the answer.
ROUTES = {
    "runs": ({}, {}),
    "run": (RUN, {"bucket_cap_mb": 1, "link_gbit": 100}),
    "timeline": ({"run": "rebuild"}, {"rank": 1, "step": 0}),
    "ranks_timeline": ({"run": "rebuild"}, {"step": 0}),
    "arrivals": (RUN, {}),
    "memory_curve": ({"run": "vgg16"}, {"rank": 1}),
    "balance": ({"run": "uneven-split"}, {}),
    "plan": (RUN, {"cap": 1, "torch": "2.3", "views": 1, "compress": 1, "link": 100}),
    "compare": ({"run": "vgg16", "base": "vgg16-cap25-views"}, {}),
    "peer": (RUN, {"rank": 1}),
}
#: Left out unless they are set.
OPTIONAL = (".module", ".unused")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def current():
    return surface()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    logs = tmp_path_factory.mktemp("surface")
    for run in EXAMPLES.iterdir():
        (logs / run.name).symlink_to(run)
    Job(world_size=40).write_all(logs / "wide")
    Job(world_size=40).write_all(logs / "wide", "late{}.json", steps=[7, 8])
    with running_tensorboard("--logdir", logs, "--ddp_buckets_jobs=1") as url:
        yield url


def lacks(value, path):
    """Whether an object on the way along a path such as ``.runs[].settings.*.value`` is without its key."""
    if value is None or not path:
        return False
    if path.startswith(("[]", ".*")):
        return any(lacks(item, path[2:]) for item in (value.values() if isinstance(value, dict) else value))
    key = path[1:].split(".")[0].split("[")[0]
    return key not in value or lacks(value[key], path[1 + len(key) :])


def missing_keys(answer, paths):
    return [path for path in paths if not path.endswith(OPTIONAL) and lacks(answer, path)]


def test_every_command_keeps_its_flags(released, current):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(current["flags"][command]), command


def test_every_function_takes_its_arguments_as_before(released, current):
    for name, parameters in released["signatures"].items():
        now = current["signatures"][name]
        assert now[: len(parameters)] == parameters, name
        assert all("_empty" not in default for _, _, default in now[len(parameters) :]), name


def test_every_type_and_error_can_be_imported_from_where_it_was(released, current):
    assert set(map(pkgutil.resolve_name, released["types"])) <= set(map(pkgutil.resolve_name, current["types"]))
    assert issubclass(errors.InputError, errors.DdpBucketsError)
    assert issubclass(errors.UsageError, errors.DdpBucketsError)


def test_every_id_can_still_be_gated(released, current):
    assert set(released["ids"]) <= set(current["ids"])


def test_every_key_keeps_its_type_and_values(released, current):
    for result, paths in released["keys"].items():
        for path, held in paths.items():
            assert set(held.split()) <= set(current["keys"][result][path].split()), (result, path)


@pytest.mark.parametrize("command", ["report", "plan", "balance", "compare"])
def test_a_command_prints_every_key(released, command):
    runs = [EXAMPLES / "extra-context-simulated"] * (2 if command == "compare" else 1)

    answer = json.loads(ddp_buckets(command, *runs, "--json").stdout)

    assert missing_keys(answer, released["keys"][command]) == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_answers_with_every_key_and_heeds_its_parameters(released, url, route):
    needed, further = ROUTES[route]

    answer = ask_json(url, route, **needed)

    whole = {"schema": 1, "runs": [answer]} if route == "run" else answer
    assert missing_keys(whole, released["keys"]["report" if route == "run" else route]) == []
    for name, value in further.items():
        assert ask_json(url, route, **needed, **{name: value}) != answer, name


def test_a_run_is_chosen_by_window_and_keeps_the_rank_asked_for(url):
    latest = ask_json(url, "run", run="wide")
    left_out = next(rank for rank in range(40) if all(shown["rank"] != rank for shown in latest["ranks"]))

    first = ask_json(url, "run", run="wide", window=0, rank=left_out)

    assert (latest["window"]["index"], first["window"]["index"]) == (1, 0)
    assert left_out in [shown["rank"] for shown in first["ranks"]]


@pytest.mark.parametrize("switch", ["rescan", "summaries"])
def test_the_listing_takes_its_switches(url, switch):
    assert [ask(url, "runs", **{switch: value})[0] for value in (0, "x")] == [200, 400]


@pytest.mark.parametrize("base", [{}, {"base": "rebuild"}], ids=["run", "comparison"])
@pytest.mark.parametrize(
    ("params", "media_type"),
    [
        ({"format": "html"}, "text/html"),
        ({"format": "markdown"}, "text/markdown"),
        ({"format": "json"}, "application/json"),
        *(
            ({"format": "csv", "table": t}, "text/csv")
            for t in ("communication", "buckets", "ranks", "steps", "findings")
        ),
    ],
)
def test_every_export_is_served(url, base, params, media_type):
    status, headers, _ = ask(url, "export", **RUN, **base, **params)

    assert (status, headers.get_content_type()) == (200, media_type)


def test_the_bundle_and_errors_are_served_as_before(url):
    status, _, body = ask(url, "run", run="absent")

    assert (ask(url, "index.js")[0], status, list(json.loads(body))) == (200, 404, ["error"])
