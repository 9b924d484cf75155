import pytest
from playwright.sync_api import expect

from tests.support.browser import VIEWS, cell_texts, opened_tab
from tests.support.crashes import all_nccl, oom, pickled, write_files
from tests.support.tensorboard import running_tensorboard, wait_for


@pytest.fixture(scope="module")
def crashes(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    write_files(folder / "crashed", {"train.log": all_nccl() + oom(requested=1024, others=[(701, 1536)])})
    write_files(
        folder / "snapshots", {"rank0.pickle": pickled(), "rank1.pickle": pickled(activation_mib=500, device=1)}
    )
    write_files(folder / "a-quiet-log", {"train.log": "step 1 loss 0.5\n" * 40_000})
    with running_tensorboard("--logdir", folder) as url, opened_tab(browser, url) as tab:
        yield tab


@pytest.mark.parametrize("run", ["crashed", "snapshots"])
def test_a_run_without_a_trace_has_an_answer_in_every_view(crashes, run):
    answers = {
        "overview": "Rank",
        "memory": "Rank",
        "runs": "2 runs",
        **({"plan": "only its model's state"} if run == "snapshots" else {}),
    }
    for view in VIEWS:
        crashes.show(run=run, view=view, base="crashed" if run == "snapshots" else "snapshots")

        expect(crashes.frame.get_by_role("alert")).to_have_count(0)
        if view != "compare":
            expect(crashes.heading).to_contain_text(answers.get(view, "has no trace"))
    assert cell_texts(crashes.card("Runs"), "crashed")[1:3] == ["4", "no trace"]


def test_a_crash_shows_the_card_and_a_snapshot_its_lines(crashes):
    crashes.show(run="crashed", view="memory")
    cells = cell_texts(crashes.card("The card as the allocation failed"), "rank 0")
    assert cells[2:] == ["1,024 MiB", "384.0 MiB", "40.0 GiB"]

    crashes.show(run="snapshots", view="memory", rank=1)
    assert cell_texts(crashes.card("What is alive at the peak"), "net.py:40")[:2] == ["activations", "500.0 MiB"]


def test_the_step_is_stacked_with_its_peak_and_buckets_marked(tab):
    tab.show(run="context", view="memory")

    chart = tab.card("What is alive at the peak").locator("svg.plot")
    expect(chart.locator("circle")).to_have_count(1)
    tones = chart.locator("path.area").evaluate_all("paths => paths.map(path => path.dataset.tone)")
    assert tones == ["parameters", "buckets", "gradients", "activations"]
    assert chart.locator("[data-tip^='bucket ']").count() > 1


def test_the_plan_takes_a_batch_size(tab):
    tab.show(run="context", view="plan")
    card = tab.card("Another batch, length or precision")
    expect(card).not_to_be_in_viewport(ratio=1)
    tab.frame.get_by_role("button", name="Another batch, length or precision").click()
    expect(card).to_be_in_viewport(ratio=0.99)

    tab.enter("Batch size", "1000000")
    expect(card).to_contain_text("does not fit into")
    options = tab.card("Settings that fit")
    expect(options).to_contain_text("These settings do not fit")
    options.get_by_role("button", name="Plan for").first.click()
    expect(card).to_contain_text(" reserves ")

    tab.enter("Batch size", "2.5")
    expect(card.get_by_role("alert")).to_contain_text("whole number")
    wait_for(lambda: tab.page.wait_for_timeout(20) or tab.faults)
    tab.page.wait_for_load_state("networkidle")
    assert {"400" in fault for fault in tab.faults} == {True}
    tab.faults.clear()
