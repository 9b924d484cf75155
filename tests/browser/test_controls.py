"""What the fields and boxes do with a change that is taken back, refused or still on its way."""

import pytest
from playwright.sync_api import expect

from tests.support.nccl_traces import MIB, Job, write_run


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
    tab.page.route("**/plan?*cap=7", lambda route: held.append(route), times=1)

    with tab.page.expect_request("**/plan?*cap=7"):
        tab.enter("Exact cap", "7")
    copy.click(force=True)

    assert tab.page.evaluate("navigator.clipboard.readText()") == "before"
    held[0].continue_()
    copy.click()
    expect(tab.frame.get_by_role("button", name="Copied")).to_be_visible()
    assert "bucket_cap_mb=7" in tab.page.evaluate("navigator.clipboard.readText()")
