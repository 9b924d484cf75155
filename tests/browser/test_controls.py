"""What the fields and boxes do with a change that is taken back, refused or still on its way."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.nccl_traces import MIB, Job, write_run
from tests.support.tensorboard import wait_for


@pytest.fixture(scope="module", autouse=True)
def more_runs(logdir):
    write_run(logdir / "cap-10", Job(limits_bytes=(10 * MIB,), bucket_views=True))
    write_run(logdir / "one-process", Job(data_parallel=True))


@pytest.mark.parametrize("run", ["context", "cap-10", "one-process"])
def test_ticking_a_box_twice_restores_the_runs_own_setting(tab, run):
    tab.show(run=run, view="plan")
    address = tab.page.evaluate("location.hash")

    for label in ("Pass no cap", "Gradients as bucket views", "16-bit compression"):
        tab.frame.get_by_label(label).click()
        assert tab.page.evaluate("location.hash") != address, label
        tab.frame.get_by_label(label).click()
        assert tab.page.evaluate("location.hash") == address, label


def test_a_line_cannot_be_copied_while_the_next_is_on_its_way(tab):
    tab.show(run="context", view="plan", cap=3)
    copy = tab.card("What if").get_by_role("button", name="Copy")
    tab.page.evaluate("navigator.clipboard.writeText('before')")
    held = []
    # The card on more ranks asks for this cap too, and its request names the ranks.
    new_plan = re.compile(r"/plan\?(?!.*ranks=).*cap=7")
    tab.page.route(new_plan, lambda route: held.append(route), times=1)

    tab.enter("Exact cap", "7")
    wait_for(lambda: tab.page.wait_for_timeout(20) or held)
    copy.click(force=True)

    assert tab.page.evaluate("navigator.clipboard.readText()") == "before"
    held[0].continue_()
    copy.click()
    expect(tab.frame.get_by_role("button", name="Copied")).to_be_visible()
    assert "bucket_cap_mb=7" in tab.page.evaluate("navigator.clipboard.readText()")


def assert_only_refusals(tab):
    assert all("status of 400" in fault for fault in tab.faults)
    tab.faults.clear()


@pytest.mark.parametrize(
    ("view", "label", "refused"),
    [
        ("buckets", "The job's bucket_cap_mb", "1e30"),
        ("communication", "The link's nominal speed", "0"),
        ("plan", "Exact cap", "-1"),
        ("plan", "Link speed", "1e-300"),
    ],
)
def test_a_refused_number_gets_a_message_at_its_field_and_the_page_stays(tab, view, label, refused):
    tab.show(run="context", view=view)
    field, cards = tab.frame.get_by_label(label), tab.frame.locator(".card h2")
    tab.enter(label, "5")
    tab.settle()
    before = tab.page.evaluate("location.hash"), cards.all_inner_texts()

    tab.enter(label, refused)

    expect(field).to_have_accessible_description(re.compile("^Not applied: .* must be"))
    tab.settle()
    expect(tab.frame.get_by_role("alert")).to_have_count(1)
    assert (tab.page.evaluate("location.hash"), cards.all_inner_texts()) == before
    tab.enter(label, "")
    expect(tab.frame.get_by_role("alert")).to_have_count(0)
    assert_only_refusals(tab)


def test_text_that_is_no_number_gets_a_message_too(tab):
    tab.show(run="context", view="plan")
    field = tab.frame.get_by_label("Exact cap")

    field.press_sequentially("1e\n")

    expect(field).to_have_accessible_description("Not applied: this is not a number.")


def test_a_link_with_refused_numbers_opens_without_them_and_says_so(tab):
    tab.show(run="context", view="memory", link_gbit="fast", bucket_cap_mb="1e30")

    expect(tab.card("Memory by rank")).to_be_visible()
    expect(tab.frame.get_by_role("alert")).to_contain_text("Not applied")
    assert_only_refusals(tab)


def test_the_scale_follows_its_fields_and_says_that_it_is_a_model(tab):
    tab.show(run="context", view="plan")
    card = tab.card("More ranks, or another strategy")

    card.get_by_label("Ranks", exact=True).fill("64")
    tab.page.keyboard.press("Enter")
    card.get_by_label("Strategy", exact=True).select_option("FSDP2")

    expect(card).to_contain_text("With FSDP2 on 64 ranks, the step would be")
    expect(card).to_contain_text("fully_shard(unit, mesh=mesh")
    expect(card).to_contain_text("a model, not a measurement")
    expect(card.locator("svg.plot")).to_have_count(3)
