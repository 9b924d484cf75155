"""The Time view: each cause leads to a place that has it."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts
from tests.support.nccl_traces import Job, Rank, write_run


@pytest.fixture(scope="module")
def stalling(logdir):
    """Rank 1 waits 80 ms longer for its data in every fourth step."""
    write_run(logdir / "stalling", Job(steps=8, ranks={1: Rank(stall_us=80_000)}))
    return "stalling"


def test_the_answer_and_the_finding_lead_to_the_slow_steps(tab, stalling):
    tab.show(run=stalling)

    tab.frame.get_by_role("link", name="Where does the time go?").click()

    expect(tab.frame.get_by_role("article").filter(has_text="periodic-stall")).to_be_visible()
    slow = tab.card("Step by step").locator("tr").filter(has_text="slow")
    expect(slow).to_have_count(2)
    slow.first.get_by_role("link").press("Enter")
    tab.card("Rank by rank").get_by_role("link", name="rank 1").press("Enter")
    expect(tab.card("Causes").locator("tbody tr").first).to_contain_text("DataLoader")


@pytest.mark.parametrize(("run", "rank"), [("stalling", 0), ("stalling", 1), ("fsdp2", 0)])
def test_each_cause_leads_by_keyboard_to_a_step_and_a_lane_that_have_it(tab, stalling, run, rank):
    tab.show(run=run, view="time", rank=rank)
    timeline, links = tab.card("Timeline"), tab.card("Causes").get_by_role("link").all()

    for link in links:
        link.press("Enter")

        name = link.inner_text()
        expect(timeline.get_by_role("status")).to_contain_text(name)
        tab.settle()
        mark = timeline.locator(".block[data-tone=compute]" if name == "compute" else ".block[data-selected]")
        expect(mark.first).to_be_attached()
    assert len(links) >= 3


def test_a_bar_of_the_mean_step_leads_to_a_step_that_stalled_and_another_step_says_that_it_did_not(tab, stalling):
    tab.show(run=stalling, rank=0)
    tab.card("Ranks").locator(".block[data-tone=wait]").click()

    expect(tab.card("Timeline").locator(".block[data-tone=wait][data-selected]")).to_be_in_viewport()
    assert float(cell_texts(tab.card("Causes"), "waiting")[1].removesuffix(" ms")) == pytest.approx(80 / 4, abs=2)
    tab.card("Step by step").locator(".bars tbody tr").filter(has_not_text="slow").first.get_by_role("link").click()
    expect(tab.card("Timeline")).to_contain_text("No time goes to waiting for other ranks here")
