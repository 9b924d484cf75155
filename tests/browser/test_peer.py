"""Beside torch-tb-profiler. Its own tab is never opened here, because it loads a library from the internet."""

import json
import shutil
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts, opened_tab, place_hash
from tests.support.peer import use_peer
from tests.support.shared import DATA, needs_shared
from tests.support.tensorboard import fetch, running_tensorboard, wait_for

NCCL_RUN = "ddp-resnet50-a100-ws2"


@pytest.fixture(scope="module")
def both_tabs(browser, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("beside")
    shutil.copytree(files("ddp_buckets_plugin") / "examples" / "rebuild", logdir / "team" / "rebuild")
    if DATA.is_dir():
        (logdir / NCCL_RUN).symlink_to(DATA / "traces" / NCCL_RUN)
    with pytest.MonkeyPatch.context() as patch:
        use_peer(patch)
        with running_tensorboard("--logdir", logdir) as url:
            # Its tab is listed only once it has read a run.
            wait_for(lambda: peer_runs(url))
            with opened_tab(browser, url, place_hash(run="team/rebuild")) as tab:
                yield tab


def peer_runs(url):
    return json.loads(fetch(url + "data/plugin/pytorch_profiler/runs")[2])["runs"]


def their_table(tab, run):
    # Leaving the view forgets that the table was asked for.
    tab.show(run=run)
    tab.show(run=run, view="communication")
    card = tab.card("Beside torch-tb-profiler")
    card.get_by_role("button", name="Get its table").click()
    return card


@pytest.mark.thorough
def test_both_tabs_are_offered_with_the_same_run_names(both_tabs):
    expect(both_tabs.page.get_by_role("tab", name="pytorch_profiler")).to_be_visible()
    expect(both_tabs.page.get_by_role("tab", name="DDP Buckets")).to_be_visible()
    assert peer_runs(both_tabs.home) == ["team/rebuild"]
    expect(both_tabs.frame.get_by_label("Run", exact=True)).to_have_value("team/rebuild")


@pytest.mark.thorough
def test_on_gloo_both_tables_have_the_same_calls_and_sizes(both_tabs):
    table = their_table(both_tabs, "team/rebuild").locator("tbody").filter(has_text="gloo:all_reduce")

    ours, theirs = cell_texts(table, "DDP Buckets"), cell_texts(table, "torch-tb-profiler")

    assert ours[2:5] == theirs[1:4]
    assert ours[3].endswith("MiB")


@pytest.mark.thorough
def test_its_table_follows_the_chosen_rank_and_fits_a_narrow_window(both_tabs):
    card = their_table(both_tabs, "team/rebuild")
    first = cell_texts(card.locator("tbody").filter(has_text="gloo:all_reduce"), "torch-tb-profiler")

    both_tabs.page.set_viewport_size({"width": 820, "height": 900})
    both_tabs.show(run="team/rebuild", view="communication", rank=1)

    table = card.locator("tbody").filter(has_text="gloo:all_reduce")
    ours, theirs = cell_texts(table, "DDP Buckets"), cell_texts(table, "torch-tb-profiler")
    assert ours[5] == theirs[4] != first[4]
    assert card.evaluate("card => card.scrollWidth - card.clientWidth") == 0


@needs_shared
@pytest.mark.thorough
def test_the_page_explains_why_it_gives_a_size_of_0(both_tabs):
    card = their_table(both_tabs, NCCL_RUN)
    table = card.locator("tbody").filter(has_text="nccl:all_reduce")

    assert cell_texts(table, "DDP Buckets")[3] == "292.5 MiB"
    their_size = table.locator("tr").last.locator("td").nth(2)
    expect(their_size.get_by_text("0 B", exact=True)).to_be_visible()
    explanation = card.locator("p").filter(has=both_tabs.frame.locator(".footnote")).first
    expect(explanation.locator(".footnote")).to_have_text(their_size.locator(".footnote").inner_text())
    expect(explanation).to_contain_text("record_shapes")
