"""Each figure says whose it is and what it covers, in words that fit the tab."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import logdirs, nvidia_smi
from tests.support.browser import cell_texts
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.records import header_with_gaps


def test_the_exposed_time_is_one_figure_wherever_it_shows(tab):
    tab.show(run="uneven", view="communication")
    exposed = re.search(r"([\d.]+ ms) of transfer and waiting exposed", tab.frame.locator(".headline").inner_text())[1]

    tab.show(run="uneven", view="compare", base="context")
    tab.frame.get_by_text("other figures").first.click()
    expect(tab.card("The other figures")).to_contain_text(exposed)
    tab.show(run="uneven", view="runs")
    expect(tab.card("Runs")).to_contain_text(exposed)


def test_a_step_has_the_duration_of_the_chosen_rank_in_its_menu_and_in_its_row(tab):
    tab.show(run="rebuild", rank=1, step=3)

    duration = cell_texts(tab.card("Ranks"), "rank 1")[2]
    chosen = tab.frame.get_by_label("Step", exact=True).locator("option:checked")
    expect(chosen).to_have_text(f"step 3 · {duration} on rank 1")
    expect(tab.frame.locator(".headline")).to_contain_text("mean step 578 ms")


def test_the_allocator_says_that_it_runs_on_host_time(tab):
    tab.show(run="context", view="memory")

    expect(tab.card("Allocator over time")).to_contain_text("Host time in the window")
    expect(tab.card("Allocator over time")).to_contain_text("ahead of the GPU")


@pytest.fixture(scope="module")
def half_captured(logdir):
    """The capture covers ranks 0 and 1. Rank 2 is on another host, where the recorder found no NVML."""
    elsewhere = Rank(host="node1", header=header_with_gaps("No NVML."))
    write_run(logdir / "half-captured", Job(world_size=3, profile_memory=True, ranks={2: elsewhere}))
    (logdir / "half-captured" / "nvidia-smi.node0.txt").write_text(nvidia_smi.table(nvidia_smi.stray_context_cards()))
    return "half-captured"


@pytest.mark.parametrize(("view", "title"), [("overview", "Ranks"), ("memory", "Memory by rank")])
def test_each_bar_says_what_it_covers_and_the_page_what_was_not_recorded(tab, half_captured, view, title):
    tab.show(run=half_captured, view=view)

    expect(tab.card(title).locator("tbody .qualifier")).to_have_text(["In use on the GPU"] * 2 + ["Held by PyTorch"])
    expect(tab.card(title).locator("thead")).not_to_contain_text("GPU")
    expect(tab.card("Not recorded")).to_contain_text("On rank 2: No NVML.")


def test_a_note_on_a_capture_shows_where_no_rank_has_a_bar(tab, logdir):
    logdirs.Job().write_all(logdir / "no-bars")
    (logdir / "no-bars" / "nvidia-smi.txt").write_text(nvidia_smi.table(nvidia_smi.stray_context_cards()))

    tab.show(run="no-bars", view="memory")

    expect(tab.card("Memory by rank").locator(".bar")).to_have_count(0)
    expect(tab.card("Memory by rank").locator(".notes")).to_be_visible()


def test_the_tab_names_its_own_fields_and_tensorboards_flags(tab, logdir):
    write_run(logdir / "too-deep")
    (logdir / "too-deep" / "deep.pt.trace.json").write_text('{"traceEvents": [{"args": ' + "[" * 99 + "]" * 99 + "}]}")

    tab.show(run="too-deep", view="plan")

    expect(tab.card("Problems with the run's files")).to_contain_text("TensorBoard's --ddp_buckets_max_nesting")
    expect(tab.card("What if")).to_contain_text("closes at 1 MiB (the torch menu set to 2.3)")
