"""What the tab relies on in TensorBoard's page: the address, the theme, the reload button and the clipboard."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import opened_tab
from tests.support.nccl_traces import Job, write_run
from tests.support.tensorboard import running_tensorboard


def copied_link(tab):
    tab.frame.get_by_role("button", name="Copy link").click()
    expect(tab.frame.get_by_role("button", name="Copied")).to_be_visible()
    return tab.page.evaluate("navigator.clipboard.readText()")


def test_a_copied_link_opens_the_same_state_in_a_fresh_browser(tab, browser):
    tab.show(run="windows", view="plan")
    tab.enter("Exact cap", "10")
    tab.frame.get_by_label("16-bit compression").check()
    tab.link("Buckets").click()
    tab.frame.get_by_label("Profiling window").select_option(index=0)
    tab.frame.get_by_label("Rank", exact=True).select_option("1")
    tab.frame.get_by_label("Step", exact=True).select_option("6")
    tab.card("Layout").get_by_role("button", name="bucket 1").click()

    with opened_tab(browser, tab.home, copied_link(tab).removeprefix(tab.home)) as fresh:
        expect(fresh.card("Timeline")).to_contain_text("rank 1 · step 6")
        expect(fresh.frame.get_by_role("button", name="bucket 1", expanded=True)).to_be_visible()
        fresh.link("Plan").click()
        expect(fresh.frame.get_by_label("Exact cap")).to_have_value("10")
        expect(fresh.frame.get_by_label("16-bit compression")).to_be_checked()


def test_a_link_is_copied_without_the_clipboard_api_as_on_plain_http(tab):
    tab.show(run="straggler", view="memory", rank=3)
    tab.frame.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined, configurable: true })")
    try:
        assert copied_link(tab) == tab.page.url
    finally:
        tab.frame.evaluate("delete navigator.clipboard")


def test_back_returns_to_the_previous_view(tab):
    tab.show(run="context", view="memory")
    tab.link("Plan").click()
    expect(tab.card("What if")).to_be_visible()

    tab.page.go_back()

    expect(tab.card("Memory by rank")).to_be_visible()


def test_a_change_of_theme_keeps_the_address(tab):
    tab.show(run="context")
    tab.link("Memory").click()
    address = tab.page.evaluate("location.hash")

    tab.set_theme("dark")

    assert "view=memory" in address
    assert tab.page.evaluate("location.hash") == address


def test_a_link_to_a_run_that_is_gone_says_so_and_leads_on(tab):
    tab.show(run="deleted")

    expect(tab.frame.get_by_role("alert")).to_contain_text("deleted")
    tab.link("See all runs").click()
    expect(tab.link("context")).to_be_visible()
    assert "404" in tab.faults.pop()


def test_a_rank_that_the_run_lacks_falls_back_to_one_that_it_has(tab):
    tab.show(run="context", view="buckets", rank=7)

    expect(tab.card("Timeline")).to_contain_text("rank 0")
    expect(tab.frame.get_by_role("img", name="Timeline: bucket 0")).to_be_visible()


@pytest.fixture
def empty_site(tmp_path):
    with running_tensorboard("--logdir", tmp_path) as url:
        yield url


def test_files_that_arrive_late_show_by_themselves_or_on_reload(browser, empty_site, tmp_path):
    job = Job(world_size=3)
    with opened_tab(browser, empty_site) as tab:
        facts = tab.frame.locator(".headline")
        expect(tab.heading).to_have_text("No profiler traces yet")
        expect(tab.frame.get_by_text("ddp-buckets demo")).to_be_visible()

        write_run(tmp_path / "late", job, only_ranks=[0])
        expect(facts).to_contain_text("late · 1 of 3 ranks")

        write_run(tmp_path / "late", job, only_ranks=[1])
        expect(facts).to_contain_text("2 of 3 ranks")

        write_run(tmp_path / "late", job, only_ranks=[2])
        with tab.page.expect_request("**/runs?rescan=1"):
            tab.page.locator("app-header-reload").get_by_role("button").click()
        expect(facts).to_contain_text("late · 3 ranks")
