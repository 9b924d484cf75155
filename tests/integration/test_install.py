"""The package as users get it: installed outside the checkout, with neither torch nor Node."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tensorboard import ask, ask_json, run_names, running_tensorboard, serving

CHECKOUT = Path(__file__).resolve().parents[2]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the checkout's present files, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in (name for name in names if (CHECKOUT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--no-verify", "-m", "Snapshot")):
        call("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The ``bin`` folder of a fresh environment. With git added, it is the whole PATH."""
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    (folder / "bin/git").symlink_to(shutil.which("git"))
    return folder / "bin"


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, repository, scripts, tmp_path_factory):
    environment = {**os.environ, "PATH": str(scripts), "PYTHONPATH": ""}
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        wheels = tmp_path_factory.mktemp("wheels")
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", wheels, repository, env=environment)
        (source,) = wheels.iterdir()
    # The second install finds the dependencies of the first in place.
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    call(*pip, "install", "--no-compile", source, env=environment)
    yield environment
    call(*pip, "uninstall", "--yes", "ddp-buckets-plugin", env=environment)


def assert_tab_works(url):
    package = CHECKOUT / "ddp_buckets_plugin"
    assert ask(url, "index.js")[2] == (package / "static/index.js").read_bytes()
    examples = {path.parent.name for path in package.glob("examples/*/*.gz")}
    assert set(run_names(url)) == examples
    name = min(name for name in examples if "vgg16" in name)
    buckets = ask_json(url, "run", run=name)["buckets"]
    assert [bucket["bytes"] for bucket in buckets["predicted"]] == [bucket["bytes"] for bucket in buckets["observed"]]
    assert len(buckets["observed"]) > 1
    assert ask_json(url, "timeline", run=name)["transfers"]
    assert ask_json(url, "plan", run=name, cap=100)["buckets"]


def test_the_tab_and_the_demo_work(environment, scripts):
    python = scripts / "python"
    code = "import ddp_buckets_plugin as p, importlib.util as u; print(p.__path__[0]); print(u.find_spec('torch'))"
    package, torch = call(python, "-c", code, env=environment, cwd=scripts).splitlines()
    assert (Path(package).is_relative_to(scripts.parent), torch) == (True, "None")

    with running_tensorboard("--logdir", Path(package, "examples"), env=environment, python=python) as url:
        assert_tab_works(url)

    with serving([scripts / "ddp-buckets", "demo", "--host=127.0.0.1", "--port=0"], environment) as (demo, link):
        url, _, tab = link.partition("#")
        assert tab == "ddp_buckets"
        assert_tab_works(url)
        demo.send_signal(signal.SIGINT)
        assert demo.wait() == 0
