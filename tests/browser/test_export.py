"""Downloads, the exported page, and names that must stay text in both."""

import csv
import gzip
import json

import pytest
from playwright.sync_api import expect

from tests.support import nvidia_smi
from tests.support.browser import VIEWS, cell_texts, opened_tab
from tests.support.nccl_traces import Job, Rank, build_traces

MARKUP = "<img src=x onerror=alert(1)></script><script>alert(2)</script><!-- **[a](b)** \x1b[31m"
RUN_NAME = "=1+1 <img src=x onerror=alert(1)> & é #[1]"


def download(tab, label, folder):
    menu = tab.frame.locator("details.menu")
    if menu.get_attribute("open") is None:
        menu.locator("summary").click()
    with tab.page.expect_download() as started:
        menu.get_by_role("button", name=label).click()
    path = folder / started.value.suggested_filename
    started.value.save_as(path)
    return path


def test_a_table_downloads_as_csv(tab, tmp_path):
    tab.show(run="context")

    path = download(tab, "CSV: buckets", tmp_path)

    rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    assert path.suffix == ".csv"
    assert [int(row["bytes"]) for row in rows] == Job().bucket_bytes


def test_an_exported_comparison_works_from_disk_and_makes_no_request(tab, browser, tmp_path):
    tab.show(run="vgg16-cap25-views", view="compare", base="vgg16")
    path = download(tab, "HTML page", tmp_path)

    with opened_tab(browser, path.as_uri(), "", color_scheme="dark", offline=True) as page:
        expect(page.heading).to_have_text(tab.heading.inner_text())
        expect(page.card("Settings that changed")).to_have_css("background-color", "rgb(48, 48, 48)")

        page.frame.get_by_label("Run", exact=True).select_option("vgg16")
        page.link("Buckets").click()
        page.frame.get_by_label("Rank", exact=True).select_option("1")
        expect(page.card("Timeline")).to_contain_text("rank 1")
        expect(page.frame.get_by_role("img", name="Timeline: bucket 5")).to_be_visible()

        page.link("Plan").click()
        page.frame.get_by_role("slider").press("End")
        expect(page.card("What if").get_by_role("row").filter(has_text="What if")).to_contain_text("1 bucket")

        page.link("Communication").click()
        expect(page.card("Beside torch-tb-profiler")).to_contain_text("This exported page leaves that out")
        assert cell_texts(page.card("Communication Operations Stats"), "gloo:all_reduce")[3] == "88.0 MiB (92.2 MB)"

        page.page.reload()
        expect(page.card("Bandwidth by message size")).to_be_visible()
        assert page.frame.evaluate("performance.getEntriesByType('resource').length") == 0


@pytest.fixture(scope="module")
def hostile_run(logdir):
    """Markup in the names of the run, a file, the host, the GPU, a process and the simulation's label."""
    folder = logdir / RUN_NAME
    folder.mkdir()
    rank = Rank(host=MARKUP, gpu_name=MARKUP)
    for number, trace in enumerate(build_traces(Job(ranks={0: rank, 1: rank}))):
        trace["ddp_buckets_simulated"] = MARKUP
        text = json.dumps(trace).replace("Optimizer.step#SGD", "Optimizer.step#<img src=x onerror=alert(1)>")
        (folder / f"{number}.pt.trace.json.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "<img src=x onerror=alert(1)>.pt.trace.json").touch()
    cards = nvidia_smi.stray_context_cards()
    cards[1].processes.append(nvidia_smi.Process(77, 100, "<img/src=x>"))
    (folder / "nvidia-smi.txt").write_text(nvidia_smi.table(cards))
    return RUN_NAME


def assert_names_stay_text(tab, run):
    for view in VIEWS:
        tab.show(run=run, view=view)
        expect(tab.frame.locator("main")).to_contain_text(run)
        if view != "runs":
            expect(tab.frame.locator(".headline")).to_contain_text("</script><script>alert(2)</script>")
            expect(tab.card("Problems with the run's files")).to_contain_text("onerror=alert(1)>.pt.trace.json")
        expect(tab.frame.locator("body img, main script, main a[href=b]")).to_have_count(0)
    tab.show(run=run, view="overview")
    tab.card("Ranks").get_by_role("link", name="rank 1").hover()
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(tab.frame.locator("body img")).to_have_count(0)


def test_markup_in_names_stays_text_in_the_tab_and_in_the_export(tab, browser, hostile_run, tmp_path):
    assert_names_stay_text(tab, hostile_run)

    with opened_tab(browser, download(tab, "HTML page", tmp_path).as_uri(), "") as page:
        assert_names_stay_text(page, hostile_run)
