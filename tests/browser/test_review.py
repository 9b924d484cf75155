"""What a team relies on: links that keep their figures, both sides' windows, exports and the list of runs."""

import csv
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support import logdirs
from tests.support.browser import cell_texts, opened_tab
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.tensorboard import running_tensorboard

LONG_NAME = "x" * 130


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    for name in ("a", "b"):
        write_run(folder / name, Job(first_step=5), stamp=1)
    write_run(folder / "a", Job(first_step=20, input_us=30_000), stamp=2)
    for name, delay_us in (("exp_10", 40_000), ("exp_2", 9000), (LONG_NAME, 0)):
        write_run(folder / name, Job(world_size=4, steps=6, ranks={2: Rank(delay_us=delay_us)}))
    (folder / "broken").mkdir()
    (folder / "broken" / "rank0.pt.trace.json").write_text("not JSON")
    return folder


@pytest.fixture(scope="module")
def own_tab(browser, logs):
    with running_tensorboard("--logdir", logs) as url, opened_tab(browser, url) as tab:
        yield tab


def download(tab, label):
    tab.frame.locator("details.menu").evaluate("menu => menu.open = true")
    with tab.page.expect_download() as waiting:
        tab.frame.get_by_role("button", name=label).click()
    return waiting.value.path()


@pytest.mark.thorough
def test_each_side_keeps_its_window_through_a_swap(own_tab):
    tab = own_tab
    tab.show(run="a", view="compare", base="b")
    expect(tab.heading).to_contain_text("Worse")
    tab.frame.get_by_label("Profiling window").select_option(label="0: steps 5–7")
    expect(tab.heading).to_contain_text("No measurable change")

    tab.frame.get_by_role("button", name="Swap").click()

    expect(tab.frame.get_by_label("The base's window").locator("option:checked")).to_have_text("0: steps 5–7")
    expect(tab.heading).to_contain_text("No measurable change")
    tab.frame.get_by_label("The base's window").select_option(label="1: steps 20–22")
    expect(tab.heading).to_contain_text("Better")


def test_two_windows_of_one_run_compare_and_only_what_moved_shows(own_tab, browser, tmp_path):
    tab = own_tab
    tab.show(run="a", view="compare")

    tab.frame.get_by_label("Base run").select_option(label="this run, in another window")

    expect(tab.heading).to_contain_text("most of all in the DataLoader")
    expect(tab.card("What moved").locator("tbody th")).to_have_text(
        ["Samples a second", "Step time", "DataLoader in a step"]
    )
    expect(tab.frame.get_by_text("Compute in a step")).to_be_hidden()
    tab.frame.get_by_text("other figures").first.press("Enter")
    for row in download(tab, "Markdown").read_text().partition("What moved")[2].partition("How they")[0].splitlines():
        label, *figures = (cell.strip() for cell in row.strip("|").split("|"))
        if figures and figures[0][0].isdigit():
            shown = tab.frame.get_by_role("rowheader", name=label, exact=True).locator("~ td").all_inner_texts()
            assert [text.replace(".0 MiB", " MiB") for text in shown[:2]] == figures[:2]
    page = shutil.copy(download(tab, "HTML page"), tmp_path / "page.html")
    with opened_tab(browser, page.as_uri(), "") as exported:
        expect(exported.heading).to_have_text(tab.heading.inner_text())
    tab.frame.get_by_role("button", name="Swap").click()
    expect(tab.heading).to_contain_text("Better")


def test_a_link_speed_stays_with_its_run_through_a_swap(own_tab):
    tab = own_tab
    tab.show(run="b", view="compare", base="a", base_window=0, link_gbit=800)
    expect(tab.frame.get_by_text("The base cannot show whether it had low-bandwidth")).to_be_visible()

    tab.frame.get_by_role("button", name="Swap").click()
    expect(tab.frame.get_by_text("The run cannot show whether the base's low-bandwidth")).to_be_visible()
    tab.frame.get_by_role("button", name="Swap").click()

    tab.link("Communication").click()
    expect(tab.frame.get_by_label("The link's nominal speed")).to_have_value("800")


def test_an_exported_page_keeps_the_what_if(own_tab, browser, tmp_path):
    own_tab.show(run="b", view="plan", cap=7, views=1, link=3, ranks=16)
    page = shutil.copy(download(own_tab, "HTML page"), tmp_path / "page.html")

    with opened_tab(browser, page.as_uri(), "") as exported:
        expect(exported.card("What if").locator("pre")).to_have_text(
            own_tab.card("What if").locator("pre").inner_text()
        )
        figures = [one.card("What if").locator("dd").all_inner_texts() for one in (exported, own_tab)]
        assert figures[0] == figures[1] != []
        expect(exported.frame.get_by_text("leaves that out")).to_have_count(0)


def test_a_row_of_all_runs_opens_its_own_window(own_tab):
    tab = own_tab
    tab.show(run="a", view="runs", window=0)

    expect(
        tab.card("Runs").locator("tr").filter(has_text="DataLoader").get_by_role("link", name="a", exact=True)
    ).to_be_visible()
    tab.link("a").click()

    expect(tab.frame.get_by_label("Profiling window").locator("option:checked")).to_have_text("1: steps 20–22")


@pytest.mark.parametrize(
    ("text", "names"), [("critical", ["broken"]), ("input-bound", ["a"]), ("exp_ in sync", ["exp_10", "exp_2"])]
)
def test_runs_are_filtered_by_state_and_by_a_findings_id(own_tab, text, names):
    own_tab.show(view="runs", filter=text)

    expect(own_tab.card("Runs").locator("tbody th a")).to_have_text(names)


def test_the_tables_of_a_comparison_hold_both_runs_and_the_base_is_not_compared_with_itself(own_tab):
    tab = own_tab
    tab.show(run="a", view="compare", base="b")

    with download(tab, "CSV: ranks").open() as table:
        assert {row["run"] for row in csv.DictReader(table)} == {"a", "b"}
    tab.frame.get_by_label("Run", exact=True).select_option("b")
    expect(tab.frame.locator("details.menu summary")).to_have_text("Export")


def test_an_exported_page_opens_at_the_view_and_rank(own_tab, browser, tmp_path):
    own_tab.show(run="exp_2", view="buckets", rank=3)
    page = shutil.copy(download(own_tab, "HTML page"), tmp_path / "page.html")

    with opened_tab(browser, page.as_uri(), "") as exported:
        expect(exported.card("Timeline")).to_contain_text("rank 3")


def test_a_link_to_a_rank_that_is_missing_says_so(own_tab):
    own_tab.show(run="b", rank=7)

    expect(own_tab.frame.get_by_text("no trace of rank 7, so rank 0 is shown")).to_be_visible()


def test_the_worst_run_is_on_top_and_the_list_survives_going_back(own_tab):
    tab = own_tab
    tab.show(view="runs")
    names = tab.card("Runs").locator("tbody th a")

    expect(names).to_have_text(["broken", "exp_10", "a", "exp_2", LONG_NAME, "b"])
    assert tab.card("Runs").evaluate("card => card.scrollWidth <= card.clientWidth")
    assert "none" not in cell_texts(tab.card("Runs"), "broken")[1]
    tab.frame.get_by_role("button", name="Run", exact=True).click()
    tab.frame.get_by_label("Filter runs").fill("exp_")
    expect(names).to_have_text(["exp_2", "exp_10"])
    tab.link("exp_10").click()
    tab.page.go_back()
    expect(names).to_have_text(["exp_2", "exp_10"])
    assert "filter=exp_" in tab.page.url


def test_a_link_and_the_open_page_keep_their_window_when_a_later_one_arrives(own_tab, logs):
    tab = own_tab
    tab.show(run="b", step=6)
    tab.page.wait_for_url(re.compile(r"window=\d*%40"))
    link, facts = tab.page.url, tab.frame.locator(".headline").inner_text()

    write_run(logs / "b", Job(first_step=20, input_us=50_000), stamp=2)

    expect(tab.frame.get_by_role("link", name="Show the latest, window 1")).to_be_visible()
    assert tab.frame.locator(".headline").inner_text() == facts
    tab.show(run="exp_2")
    tab.open(link)
    expect(tab.frame.locator(".headline")).to_have_text(facts, use_inner_text=True)


def test_a_link_keeps_its_steps_while_folders_arrive_and_go(own_tab, logs):
    tab, window = own_tab, own_tab.frame.get_by_label("Profiling window")
    write_run(logs / "job" / "iteration_10", Job(first_step=10))
    tab.show(run="job/iteration_10")
    expect(tab.frame.get_by_label("Step", exact=True)).to_contain_text("step 10")

    for first in (110, 210):
        write_run(logs / "job" / f"iteration_{first}", Job(first_step=first))
    expect(window.locator("option")).to_have_count(3)
    expect(window.locator("option:checked")).to_have_text("0: steps 10–12")
    window.select_option(label="1: steps 110–112")
    expect(window.locator("option:checked")).to_have_text("1: steps 110–112")
    link = tab.page.url
    shutil.rmtree(logs / "job" / "iteration_10")
    tab.show(run="exp_2")
    tab.open(link)

    expect(window.locator("option:checked")).to_have_text("0: steps 110–112")
    tab.faults = [fault for fault in tab.faults if "404" not in fault]


def test_back_returns_to_the_second_page_of_runs(own_tab, logs):
    tab = own_tab
    for number in range(90):
        logdirs.Job(world_size=1).write_all(logs / f"many_{number}")
    tab.show(run="b", view="runs", filter="many", sort="Run")
    expect(tab.card("Runs")).to_contain_text("90 runs")
    tab.frame.get_by_role("button", name="Next runs").click()
    tab.link("many_89").click()

    tab.page.go_back()

    expect(tab.link("many_89")).to_be_in_viewport()


def test_a_link_waits_for_its_run_and_an_unfinished_trace_is_named(own_tab, logs):
    tab = own_tab
    tab.show(run="b")
    for run in logs.iterdir():
        shutil.rmtree(run)
    (logs / "stopped").mkdir()
    (logs / "stopped" / "rank0.pt.trace.json.tmp").write_text('{"schemaVersion": 1, "traceEvents": [')

    expect(tab.heading).to_have_text("No profiler traces yet")
    expect(tab.frame.get_by_role("alert")).to_contain_text("stopped/rank0.pt.trace.json.tmp is still being written")
    tab.show(run="later")
    write_run(logs / "earlier")
    expect(tab.frame.get_by_role("alert").filter(has_text="later")).to_be_visible()
    write_run(logs / "later")
    expect(tab.frame.locator(".headline")).to_contain_text("later · 2 ranks")
    tab.faults = [fault for fault in tab.faults if "404" not in fault]
