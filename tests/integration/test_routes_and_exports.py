"""What the tab asks of a real TensorBoard."""

import json

import pytest

from ddp_buckets_plugin.cli.demo import EXAMPLES
from tests.support.logdirs import Job
from tests.support.tensorboard import ask, ask_json, running_tensorboard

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


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    for run in EXAMPLES.iterdir():
        (logs / run.name).symlink_to(run)
    Job(world_size=40).write_all(logs / "wide")
    Job(world_size=40).write_all(logs / "wide", "late{}.json", steps=[7, 8])
    with running_tensorboard("--logdir", logs, "--ddp_buckets_jobs=1") as url:
        yield url


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_heeds_its_parameters(url, route):
    needed, further = ROUTES[route]

    answer = ask_json(url, route, **needed)

    assert "error" not in answer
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


def test_the_bundle_and_errors_are_served(url):
    status, _, body = ask(url, "run", run="absent")

    assert (ask(url, "index.js")[0], status, list(json.loads(body))) == (200, 404, ["error"])
