"""Many ranks and many buckets keep to a page that can be read."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts
from tests.support.nccl_traces import Job, Rank, write_run

MOST_ELEMENTS = 2500


@pytest.fixture(scope="module")
def many_ranks(logdir):
    write_run(logdir / "many-ranks", Job(world_size=48, steps=4, ranks={37: Rank(delay_us=9000)}))
    return "many-ranks"


@pytest.fixture(scope="module")
def many_buckets(logdir):
    """One bucket of one parameter, then 199 of 25 and one of 24."""
    write_run(logdir / "many-buckets", Job(steps=1, shapes=((512, 512),) * 5000))
    return "many-buckets"


def test_many_ranks_show_as_a_spread_with_the_outlier(tab, many_ranks):
    tab.show(run=many_ranks)
    card = tab.card("Ranks")

    expect(card.locator("tbody tr")).to_have_count(6)
    expect(card.get_by_role("link", name="rank 37")).to_be_visible()
    expect(card.get_by_role("img", name="Waiting, over 48 ranks")).to_be_visible()

    tab.frame.get_by_label("Rank", exact=True).select_option("47")
    expect(card.get_by_role("link", name="rank 47")).to_be_visible()
    expect(tab.card("Communication Operations Stats")).to_contain_text("rank 47")


def test_hundreds_of_buckets_are_paged_and_a_link_turns_to_its_bucket(tab, many_buckets):
    tab.show(run=many_buckets, view="buckets", bucket=150)

    assert cell_texts(tab.card("Layout"), "bucket 150")[1] == "25.0 MiB"
    expect(tab.card("Layout")).to_contain_text("201 buckets")
    expect(tab.card("Timeline").locator(".lane-name[data-selected]")).to_have_text("buckets 143–153")
    assert tab.frame.locator("main *").count() < MOST_ELEMENTS


def test_a_plan_of_thousands_of_buckets_draws_no_more_than_the_screen_can_show(tab, many_buckets):
    tab.show(run=many_buckets, view="plan", cap=1)

    assert cell_texts(tab.card("What if"), "What if")[1] == "5,000 buckets"
    assert tab.frame.locator("main *").count() < MOST_ELEMENTS
