from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import nvidia_smi
from tests.support.browser import VIEWS
from tests.support.nccl_traces import Job, Rank, write_run

AXE = Path(__file__).resolve().parents[2] / "frontend" / "node_modules" / "axe-core" / "axe.min.js"
#: For each view, a place where it has much to show.
PLACES = {
    "overview": {"run": "damaged"},
    "buckets": {"run": "rebuild", "step": 1, "bucket": 1},
    "memory": {"run": "context"},
    "time": {"run": "straggler", "cause": "input", "rank": 2},
    "communication": {"run": "straggler"},
    "plan": {"run": "uneven", "cap": 10},
    "compare": {"run": "vgg16-cap25-views", "base": "vgg16"},
    "runs": {"run": "context"},
}
#: Charts redraw in the frame after the one in which their width changed.
CUT_OFF = """async () => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    const boxes = [...document.querySelectorAll("html, .card, .finding, .banner")];
    return boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.ariaLabel ?? box.tagName);
}"""


@pytest.mark.skipif(not AXE.is_file(), reason="axe-core is missing: run `npm ci` in frontend/")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_axe_finds_no_serious_violation(tab, theme, view):
    tab.set_theme(theme)
    tab.show(view=view, **PLACES[view])
    if not tab.frame.evaluate("'axe' in window"):
        tab.frame.evaluate(AXE.read_text(encoding="utf-8"))

    violations = tab.frame.evaluate("axe.run({ resultTypes: ['violations'] }).then(result => result.violations)")

    serious = [each for each in violations if each["impact"] in ("serious", "critical")]
    assert [(each["id"], node["html"], node["failureSummary"]) for each in serious for node in each["nodes"]] == []


@pytest.fixture(scope="module")
def crowded(logdir):
    """Long names, large figures, and as many steps and GPUs as get a column each."""
    name = "team/" + "an_experiment_with_a_long_name_" * 4
    rank = Rank(host="ip-10-200-113-254.us-west-2.compute.internal", gpu_name="NVIDIA RTX PRO 6000 Blackwell Max-Q")
    ranks = {**dict.fromkeys(range(4), rank), 2: replace(rank, delay_us=150_000, slowdown=2)}
    write_run(logdir / name, Job(world_size=4, steps=14, profile_memory=True, ranks=ranks))
    cards = [nvidia_smi.Card(gpu, [nvidia_smi.Process(1000 + gpu, 13_614)], total_mib=40_960) for gpu in range(10)]
    (logdir / name / "nvidia-smi.txt").write_text(nvidia_smi.table(cards))
    return name


@pytest.mark.parametrize("view", VIEWS)
def test_nothing_is_cut_off_in_a_narrow_window(tab, crowded, view):
    size, cut_off = tab.page.viewport_size, []
    try:
        # A wrong cap makes the bucket tables as wide as they get.
        for place in (PLACES[view], {"run": crowded, "base": "vgg16", "bucket": 1, "bucket_cap_mb": 5}):
            tab.show(view=view, **place)
            for width in (1280, 1024, 820):
                tab.page.set_viewport_size({"width": width, "height": 800})
                cut_off += [(width, name) for name in tab.frame.evaluate(CUT_OFF)]
    finally:
        tab.page.set_viewport_size(size)

    assert cut_off == []


def test_the_labels_of_a_heat_map_fit_their_cells(tab, logdir):
    write_run(logdir / "twelve-steps", Job(world_size=4, steps=12, ranks={2: Rank(delay_us=150_000)}))
    tab.show(run="twelve-steps", view="communication")

    overflowing = tab.frame.locator(".heat td").evaluate_all(
        "cells => cells.map(cell => cell.firstChild.getBoundingClientRect().width > cell.clientWidth)"
    )

    assert overflowing == [False] * (2 * 4 * 12)


def test_views_and_buckets_open_by_keyboard(tab):
    tab.show(run="context")
    keyboard = tab.page.keyboard

    tab.frame.get_by_label("Run", exact=True).focus()
    for key in ("Tab", "Tab", "Enter"):
        keyboard.press(key)
    tab.card("Layout").focus()
    for key in ("Tab", "Tab", "Enter"):
        keyboard.press(key)

    expect(tab.frame.get_by_role("button", name="bucket 0", expanded=True)).to_be_focused()
    expect(tab.frame.get_by_role("table", name="Parameters of the bucket")).to_contain_text("1000 × 1024")


def test_arrow_keys_read_out_the_exact_values_of_a_card(tab):
    tab.show(run="context", view="memory")
    tooltip = tab.frame.get_by_role("tooltip")

    tab.card("Who holds memory on which GPU").focus()
    # Past the card's source and the names of the two GPUs, to the first size.
    for _ in range(4):
        tab.page.keyboard.press("ArrowRight")

    expect(tooltip).to_have_text(f"{3614 << 20:,} bytes")
    tab.page.keyboard.press("ArrowRight")
    expect(tooltip).to_have_text(f"{575 << 20:,} bytes")
    tab.page.keyboard.press("Escape")
    expect(tooltip).to_have_count(0)
