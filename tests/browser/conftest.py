from importlib.resources import files

import pytest

from tests.support import nvidia_smi
from tests.support.browser import opened_tab, running_chromium
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.tensorboard import running_tensorboard


@pytest.fixture(scope="package")
def browser():
    with running_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="package")
def logdir(tmp_path_factory):
    """Real gloo runs from the bundled examples, and synthetic NCCL runs whose figures follow by arithmetic."""
    folder = tmp_path_factory.mktemp("logdir")
    for name in ("vgg16", "vgg16-cap25-views", "rebuild", "unsynced", "fsdp2"):
        (folder / name).symlink_to(files("ddp_buckets_plugin") / "examples" / name)
    write_run(folder / "context", Job(profile_memory=True))
    (folder / "context" / "nvidia-smi.txt").write_text(nvidia_smi.table(nvidia_smi.stray_context_cards()))
    write_run(folder / "straggler", Job(world_size=4, steps=6, ranks={2: Rank(delay_us=9000)}))
    write_run(folder / "uneven", Job(steps=6, ranks={1: Rank(slowdown=2)}))
    write_run(folder / "no-shapes", Job(record_shapes=False))
    write_run(folder / "windows", Job(first_step=5), stamp=1)
    write_run(folder / "windows", Job(first_step=20), stamp=2)
    cut, unreadable = write_run(folder / "damaged", Job(world_size=4))[1:3]
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    unreadable.write_bytes(unreadable.read_bytes()[:10] + bytes(range(255, 0, -1)))
    return folder


@pytest.fixture(scope="package")
def site(logdir):
    with running_tensorboard("--logdir", logdir, "--path_prefix", "/team/boards") as url:
        yield url


@pytest.fixture(scope="package")
def shared_tab(browser, site):
    """Loading TensorBoard's own page costs more than most tests, so they share one."""
    with opened_tab(browser, site, permissions=["clipboard-read", "clipboard-write"]) as tab:
        yield tab


@pytest.fixture
def tab(shared_tab):
    # Leaving the view resets whatever the last test opened or zoomed in it.
    shared_tab.show(run="no-shapes", view="compare")
    shared_tab.set_theme("light")
    yield shared_tab
    faults, shared_tab.faults = shared_tab.faults, []
    assert faults == []
