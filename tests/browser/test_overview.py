"""The first screen, under ``--path_prefix`` and without a network."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts
from tests.support.nccl_traces import Job

COLUMNS = [
    "Name",
    "Calls",
    "Total Size",
    "Avg Size",
    "Total Latency",
    "Avg Latency",
    "Data Transfer Time",
    "Avg Data Transfer Time",
]


def overlay(tab):
    return tab.frame.get_by_role("table", name="Buckets, predicted over observed")


@pytest.mark.parametrize(("theme", "surface"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(48, 48, 48)")])
def test_the_first_screen_holds_the_overlay_and_the_ranks_in_tensorboards_theme(tab, theme, surface):
    tab.set_theme(theme)
    tab.show(run="context")

    assert "/team/boards/" in tab.frame.url
    expect(tab.heading).to_have_text("Rank 1 holds 575 MiB on GPU 0.")
    expect(tab.frame.locator(".stats > thead th")).to_have_text(COLUMNS)
    expect(overlay(tab).get_by_text("= predicted")).to_have_count(3)
    expect(overlay(tab)).to_be_in_viewport(ratio=1)
    expect(tab.card("Ranks")).to_be_in_viewport(ratio=1)
    expect(tab.card("Ranks")).to_have_css("background-color", surface)
    first, second = tab.card("Ranks").locator("tbody tr").all()
    expect(first).to_contain_text("4,189 MiB")
    expect(second).to_contain_text("3,614 MiB")
    expect(first.locator("[data-tone=compute]")).to_be_visible()


def test_observed_and_predicted_are_drawn_to_one_scale(tab):
    tab.show(run="context")

    observed = [bar.bounding_box()["width"] for bar in overlay(tab).locator(".block").all()]
    predicted = [outline.bounding_box()["width"] for outline in overlay(tab).locator(".marker.outline").all()]
    sizes = Job().bucket_bytes
    assert observed == pytest.approx([size * max(observed) / max(sizes) for size in sizes], abs=1)
    # The outline runs 2 px outside the bar on each side.
    assert predicted == pytest.approx([width + 4 for width in observed], abs=1)


def test_a_given_cap_that_is_wrong_shows_as_a_mismatch(tab):
    tab.show(run="context", view="buckets")

    tab.enter("The job's bucket_cap_mb", "5")

    expect(tab.heading).to_contain_text("not as predicted")
    tab.link("Overview").click()
    expect(overlay(tab).get_by_text("≠ predicted").first).to_be_visible()


def test_vgg16_says_why_it_has_6_all_reduces_and_not_22(tab):
    tab.show(run="vgg16")

    expect(overlay(tab).locator("tbody tr")).to_have_count(6)
    assert cell_texts(overlay(tab), "bucket 2")[1] == "392.0 MiB"
    tab.frame.get_by_text("88.0 MiB").hover()
    expect(tab.frame.get_by_role("tooltip")).to_have_text("92,243,995 bytes")

    tab.link("Why 6 buckets and not 22").click()
    expect(tab.link("Buckets")).to_have_attribute("aria-current", "true")
    expect(tab.frame.get_by_role("article").filter(has_text="not 22")).to_contain_text("never split")


def test_bad_files_are_named_and_the_other_ranks_still_show(tab):
    tab.show(run="damaged")

    problems = tab.card("Problems with the run's files")
    expect(problems).to_contain_text("rank1.1.pt.trace.json.gz", use_inner_text=True)
    expect(problems).to_contain_text("rank2.1.pt.trace.json.gz", use_inner_text=True)
    for rank in (0, 3):
        row = tab.card("Ranks").get_by_role("row").filter(has_text=f"rank {rank}")
        expect(row.locator("[data-tone=compute]")).to_be_visible()
    expect(tab.card("Ranks").get_by_role("row").filter(has_text="rank 1").locator("[data-tone=compute]")).to_have_count(
        0
    )


def test_without_shapes_the_page_names_the_flag_and_predicts_nothing(tab):
    tab.show(run="no-shapes")

    expect(tab.card("Problems with the run's files")).to_contain_text("record_shapes=True")
    expect(overlay(tab).locator("tbody tr")).to_have_count(3)
    expect(overlay(tab).locator(".marker.outline")).to_have_count(0)


@pytest.mark.parametrize("view", ["overview", "buckets", "memory", "time", "communication", "plan", "compare"])
def test_a_simulated_run_is_labelled_in_every_view_and_a_real_one_is_not(tab, view):
    tab.show(run="context", view=view)
    expect(tab.frame.locator(".headline")).to_contain_text("simulated")
    expect(tab.frame.get_by_label("Run", exact=True).locator("option:checked")).to_have_text("context (simulated)")

    tab.show(run="rebuild", view=view)
    expect(tab.frame.locator(".headline")).not_to_contain_text("simulated")


@pytest.mark.parametrize("run", ["vgg16", "fsdp2", "unsynced", "straggler", "no-shapes"])
def test_a_laptops_screen_holds_the_answers_the_overlay_and_a_ranks_memory(tab, run):
    usual = tab.page.viewport_size
    tab.page.set_viewport_size({"width": 1280, "height": 800})
    try:
        tab.show(run=run)
        expect(tab.card("Answers").get_by_role("article")).to_have_count(4)
        for part in (tab.card("Answers"), overlay(tab), tab.card("Ranks").locator("tbody tr").first):
            expect(part).to_be_in_viewport(ratio=0.99)
    finally:
        tab.page.set_viewport_size(usual)


def test_the_answers_agree_with_the_ranks_and_lead_to_their_evidence(tab):
    tab.show(run="vgg16")

    expect(tab.card("Answers")).to_contain_text("Nothing to speed up")
    peak = cell_texts(tab.card("Ranks"), "rank 0")[-1]
    expect(tab.card("Answers")).to_contain_text(f"{peak} held by PyTorch")

    tab.frame.get_by_role("link", name="Where does the memory go?").click()
    expect(tab.heading).to_contain_text(peak)
    tab.show(run="vgg16", view="runs")
    expect(tab.card("Runs")).to_contain_text(peak)
    tab.show(run="vgg16")

    tab.frame.get_by_role("link", name="Where does the time go?").click()
    expect(tab.card("Timeline").get_by_text("The compute lane")).to_be_in_viewport()
