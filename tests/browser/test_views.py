"""What each view shows, and what its controls do."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts


def figure(card, name):
    return card.locator(".figures > div").filter(has_text=name).locator("dd").first


def test_a_bucket_opens_into_its_parameters_and_is_marked_on_the_timeline(tab):
    tab.show(run="vgg16", view="buckets")

    tab.card("Layout").get_by_role("button", name="bucket 2").click()

    parameters = tab.frame.get_by_role("table", name="Parameters of the bucket")
    assert cell_texts(parameters, "classifier.0.weight")[2:4] == ["4096 × 25088", "392.0 MiB"]
    expect(tab.card("Timeline").locator(".lane-name[data-selected]")).to_have_text("bucket 2")


def test_dragging_zooms_the_timeline_and_reset_undoes_it(tab):
    tab.show(run="context", view="buckets")
    lane = tab.frame.get_by_role("img", name="Timeline: bucket 0")
    lane.scroll_into_view_if_needed()
    transfer = lane.locator("[data-tone=transfer]")
    before, box = transfer.bounding_box(), lane.bounding_box()

    tab.page.mouse.move(before["x"] - box["width"] / 8, box["y"] + 5)
    tab.page.mouse.down()
    tab.page.mouse.move(before["x"] + box["width"] / 8, box["y"] + 5)
    tab.page.mouse.up()

    reset = tab.frame.get_by_role("button", name="Reset zoom")
    expect(reset).to_be_enabled()
    assert transfer.bounding_box()["width"] == pytest.approx(4 * before["width"], rel=0.03)
    reset.click()
    expect(reset).to_be_disabled()
    assert transfer.bounding_box()["width"] == before["width"]


def test_the_first_iteration_is_set_against_the_rebuilt_layout(tab):
    tab.show(run="rebuild", view="buckets")

    assert cell_texts(tab.card("First iteration and rebuild"), "First iteration")[1] == "1 bucket"
    expect(tab.card("Timeline").locator(".block[data-tone=rebuild]")).to_have_count(0)
    tab.frame.get_by_role("button", name="step 1 (rebuild)").click()
    expect(tab.card("Timeline").locator(".block[data-tone=rebuild]")).to_be_visible()


def test_memory_names_the_rank_that_holds_a_context_on_another_gpu(tab):
    tab.show(run="context", view="memory")

    expect(tab.frame.get_by_role("heading", name="Rank 1 holds 575 MiB on GPU 0")).to_be_visible()
    expect(tab.frame.get_by_text("Buckets are equal").first).to_be_visible()
    matrix = tab.card("Who holds memory on which GPU")
    assert cell_texts(matrix, "rank 0")[1:] == ["3,614 MiB", "–"]
    assert cell_texts(matrix, "In use")[1:] == ["4,189 MiB", "3,614 MiB"]
    expect(matrix.locator("td[data-tone=extra_context]")).to_contain_text("575.0 MiB")
    expect(tab.card("Allocator over time").get_by_text("step 6", exact=True)).to_be_visible()


def test_memory_is_drawn_against_the_capacity_on_request(tab):
    tab.show(run="context", view="memory")

    tab.frame.get_by_role("button", name="Whole GPU").click()

    bar = tab.card("Memory by rank").locator(".bar").first
    expect(bar.locator(".marker.tick")).to_have_count(1)
    whole, last = bar.bounding_box(), bar.locator("[data-tone=extra_context]").bounding_box()
    assert (last["x"] + last["width"] - whole["x"]) / whole["width"] == pytest.approx(4189 / 16384, abs=0.005)


def test_memory_without_evidence_says_how_to_record_it(tab):
    tab.show(run="straggler", view="memory")

    expect(tab.card("Who holds memory on which GPU")).to_contain_text(re.compile("not recorded.*nvidia-smi", re.I))
    expect(tab.card("What is alive at the peak")).to_contain_text("profile_memory=True")
    expect(tab.card("Allocator over time")).to_have_count(0)


def test_communication_pins_a_delay_on_its_rank_and_phase(tab):
    tab.show(run="straggler", view="communication")

    arrivals = tab.card("Who arrives last")
    assert cell_texts(arrivals.locator(".heat"), "rank 2")[1:] == ["9.0 ms"] * 6
    assert cell_texts(arrivals.locator(".ruled"), "rank 2")[-2:] == ["9.0 ms", "input"]
    ranks = tab.card("All ranks of a step")
    expect(ranks.get_by_role("img", name="Timeline: rank 2", exact=True)).to_contain_text("input, 9.2 ms")
    expect(ranks.get_by_role("img", name="rank 0, communication").locator("[data-tone=wait]").first).to_be_visible()


@pytest.mark.parametrize("clicked", [".ruled a", ".heat td[data-marked]"], ids=["name", "cell"])
def test_the_last_arriver_leads_to_its_timeline_at_the_collective_where_the_others_waited(tab, clicked):
    tab.show(run="straggler", view="communication")

    tab.card("Who arrives last").locator(clicked).first.click()

    timeline = tab.card("Timeline")
    expect(timeline).to_contain_text("rank 2 · step 5")
    expect(timeline).to_contain_text("Outlined: nccl:all_reduce: bucket 0")
    expect(timeline.locator(".block[data-selected]")).to_be_in_viewport()
    tab.frame.get_by_label("Rank", exact=True).select_option("1")
    expect(timeline.locator(".block[data-selected]")).to_have_count(0)


def test_a_nominal_speed_becomes_the_yardstick(tab):
    tab.show(run="straggler", view="communication")
    card = tab.card("Bandwidth by message size")
    expect(figure(card, "Fitted rate")).to_have_text("10.0 GB/s")

    tab.enter("The link's nominal speed", "800")

    # 10 GB/s is a tenth of 800 Gbit/s; latency, which the yardstick allows for, raises that a little.
    expect(figure(card, "Share of the link's speed")).to_have_text(re.compile(r"^1\d\.\d%$"))
    expect(tab.frame.get_by_role("article").filter(has_text="low-bandwidth")).to_be_visible()


@pytest.mark.parametrize(("torch", "counts"), [("2.3", ["6", "5", "3"]), ("2.4", ["5", "4", "2"])])
def test_the_plan_follows_the_cap_and_the_torch_version(tab, torch, counts):
    tab.show(run="vgg16", view="plan")
    tab.frame.get_by_label("torch", exact=True).select_option(torch)

    for cap, count in zip(("25", "50", "100"), counts, strict=True):
        tab.enter("Exact cap", cap)
        expect(tab.card("What if").locator("pre")).to_contain_text(f"bucket_cap_mb={cap}")
        expect(figure(tab.card("What if"), "All-reduces per step")).to_have_text(count)


def test_the_slider_and_the_switches_change_the_plan_and_its_line_can_be_copied(tab):
    tab.show(run="vgg16", view="plan")
    card = tab.card("What if")

    card.get_by_role("slider").press("End")
    card.get_by_label("Gradients as bucket views").check()

    expect(figure(card, "All-reduces per step")).to_have_text("1")
    expect(card.locator("pre")).to_contain_text("gradient_as_bucket_view=True")
    expect(figure(card, "Change in memory")).to_have_text(re.compile("^−[\\d.]+ MiB"))
    card.get_by_role("button", name="Copy").click()
    expect(card.get_by_role("button", name="Copied")).to_be_visible()
    assert tab.page.evaluate("navigator.clipboard.readText()") == card.locator("pre").inner_text()


def test_a_rank_at_half_speed_gets_a_third_of_the_batch(tab):
    tab.show(run="uneven", view="plan")

    suggested = [int(cell_texts(tab.card("Batch balance"), f"rank {rank}")[3]) for rank in (0, 1)]
    assert suggested == pytest.approx([64 * 2 / 3, 64 / 3], abs=1.5)
    expect(tab.card("Batch balance").locator("pre")).to_contain_text(str(suggested))


def test_comparing_two_real_runs_names_both_changes_the_moved_parameters_and_the_saving(tab):
    tab.show(run="vgg16-cap25-views", view="compare")

    tab.frame.get_by_label("Base run").select_option("vgg16")

    settings = tab.card("Settings that changed")
    assert cell_texts(settings, "bucket_cap_mb")[1:] == ["default", "25"]
    assert cell_texts(settings, "gradient_as_bucket_view")[1:] == ["False", "True"]
    for fold in tab.frame.locator(".fold summary").all():
        fold.click()
    moved = tab.frame.get_by_role("table", name="Moved parameters")
    assert cell_texts(moved, "classifier.3.weight")[1:] == ["64.0 MiB", "1", "0"]
    saving = cell_texts(tab.card("What moved"), "Gradients and buckets")
    assert (saving[3], saving[5]) == ("−527.8 MiB (−50.0%)", "better")
    expect(tab.card("Findings that went away")).to_contain_text("duplicate-gradients")


def test_runs_can_be_filtered_sorted_and_opened(tab):
    tab.show(run="context", view="runs")
    names = tab.card("Runs").locator("tbody th")

    tab.frame.get_by_label("Filter runs").fill("VGG")
    expect(names).to_have_count(2)
    tab.card("Runs").get_by_role("button", name="Buckets").click(click_count=2)
    expect(names).to_have_text(["vgg16-cap25-views", "vgg16"])
    assert cell_texts(tab.card("Runs"), "vgg16-cap25-views")[1:4] == ["2", "✓ in sync", "5"]
    tab.link("vgg16").click()
    expect(tab.heading).to_contain_text("6 all-reduces")


def test_unsynced_parameters_are_on_the_first_screen_beside_the_buckets_and_in_the_list(tab):
    tab.show(run="unsynced")
    expect(tab.frame.get_by_role("article", name="Is the job correct?")).to_contain_text("No: the replicas differ")
    tab.frame.get_by_role("link", name="Is the job correct?").click()

    card = tab.card("Replicas")
    assert cell_texts(card, "768 × 1024") == ["head.0.weight", "768 × 1024", "3.0 MiB"]
    sent, unsynced = (card.locator(f".block[data-tone={tone}]").last for tone in ("buckets", "unsynced"))
    assert unsynced.bounding_box()["width"] == pytest.approx(sent.bounding_box()["width"] / 4, rel=0.03)
    tab.show(view="runs")
    expect(tab.frame.get_by_role("row", name="unsynced")).to_contain_text("diverging")
    expect(tab.frame.get_by_role("row", name="vgg16-cap25-views")).to_contain_text("in sync")


def test_a_cause_in_the_step_bar_leads_to_its_place_and_the_plan_leads_with_its_fix(tab):
    tab.show(run="straggler")
    late = tab.card("Ranks").locator("tr").filter(has_text="rank 2")

    late.locator(".block[data-tone=loader]").click()

    expect(tab.card("Timeline")).to_contain_text("Outlined: DataLoader. The longest stretch loses 9.2 ms")
    expect(tab.card("Timeline").locator(".block[data-tone=loader][data-selected]")).to_be_visible()
    tab.link("Plan").click()
    expect(tab.heading).to_contain_text("Speed up the data loading of rank 2")
    assert cell_texts(tab.card("What to change first"), "1.")[1].startswith("9.0 ms")


def test_the_first_screen_of_every_run_has_the_four_answers_and_the_start_of_the_overlay(tab):
    tab.page.set_viewport_size({"width": 1280, "height": 800})
    for run in ("vgg16", "rebuild", "unsynced", "context", "straggler", "uneven", "no-shapes", "damaged"):
        tab.show(run=run)
        cards = tab.frame.get_by_role("region", name="Answers").get_by_role("article").all()
        overlay = tab.card("Communication Operations Stats").bounding_box()

        assert len(cards) == 4, run
        assert max(box["y"] + box["height"] for box in (card.bounding_box() for card in cards)) < overlay["y"] < 480, (
            run
        )


def test_a_term_of_the_glossary_is_explained_on_hover(tab):
    tab.show(run="vgg16")
    tab.frame.locator(".headline").get_by_text("mean step", exact=True).hover()

    expect(tab.frame.get_by_role("tooltip")).to_have_text(
        "The mean of the steady steps that all ranks share, stalls included."
    )


def test_an_fsdp2_run_shows_its_units_and_their_gathers_and_no_setting_of_ddp(tab):
    tab.show(run="fsdp2", view="buckets")

    expect(tab.card("Layout").get_by_text("= predicted")).to_have_count(5)
    expect(tab.card("Layout").get_by_role("button", name="unit 0 · blocks.3")).to_be_visible()
    expect(tab.card("Timeline")).to_contain_text("transfer of parameters")
    expect(tab.frame.get_by_text("bucket_cap_mb")).to_have_count(0)
