"""The card that draws how a job is split, on jobs recorded on simulated GPUs."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts, opened_tab
from tests.support.command_line import ddp_buckets

FIXTURES = Path(__file__).parents[1] / "fixtures" / "paper_gpu"
TITLE = "How the job is split"


@pytest.mark.parametrize(
    ("name", "stages", "calls", "sent"),
    [
        # 8 × 1024 × 1024 activations: in bfloat16 and float32 between the halves, and in float32 from each stage.
        ("tensor", ["each holds 1/2 of the split layers rank 0 rank 1"], "2", "48.0 MiB"),
        ("pipeline", ["stage 0 rank 0", "stage 1 rank 1"], "4", "32.0 MiB"),
    ],
)
def test_each_rank_is_drawn_in_its_place_with_the_traffic_of_its_axis(browser, tmp_path, name, stages, calls, sent):
    page = tmp_path / "report.html"
    ddp_buckets("report", FIXTURES / name, "--html", page)

    with opened_tab(browser, page.as_uri(), "") as tab:
        card = tab.card(TITLE)
        expect(card.locator(".replica .stage")).to_have_text(stages, use_inner_text=True)
        axis, size, _, *traffic = cell_texts(card.locator("tbody"), name)
        assert (axis, size, *(text.replace("\xa0", " ") for text in traffic[:2])) == (name, "2", calls, sent)
        card.get_by_role("link", name="rank 1").click()
        tab.page.wait_for_url("**rank=1**")


def test_a_data_parallel_job_has_no_such_card(tab):
    tab.show(run="context")

    expect(tab.card("Ranks")).to_be_visible()
    expect(tab.card(TITLE)).to_have_count(0)
