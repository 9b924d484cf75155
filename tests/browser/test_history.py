"""The History view follows a real job as it runs."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support import long_job
from tests.support.browser import opened_tab
from tests.support.gloo import run_ranks
from tests.support.histories import report_on
from tests.support.tensorboard import running_tensorboard, wait_for


def test_the_view_follows_a_running_job_and_reads_its_traces_once(browser, tmp_path):
    pytest.importorskip("torch")
    from tests.support.launching import launch_here

    logdir, cache = tmp_path / "logs", tmp_path / "cache"
    words = ["--logdir", "logs", "--skip", "12", "--steps", "2", long_job.__file__, "gated", "rates"]
    with ExitStack() as stack:
        job = stack.enter_context(ThreadPoolExecutor()).submit(run_ranks, launch_here, 2, tmp_path, words)
        stack.callback((tmp_path / "go").touch)
        url = stack.enter_context(running_tensorboard("--logdir", logdir, env={"DDP_BUCKETS_CACHE": str(cache)}))
        wait_for(lambda: len(list(logdir.glob("rank*.gz"))) == 2 or (job.done() and job.result()))
        wait_for(lambda: (history := report_on(logdir).history) and history.rank_count == 2)
        tab = stack.enter_context(opened_tab(browser, url))
        tab.show(run="logs", view="history")
        expect(tab.frame.locator(".headline")).to_contain_text(re.compile(r"It covers steps 0 to [123]?\d of 2 ranks"))
        expect(tab.card("Step time").locator(".window")).to_have_count(1)

        # If the traces were loaded again, they would go back into the cache.
        largest_bytes = max(entry.stat().st_size for entry in cache.iterdir())
        for entry in cache.iterdir():
            entry.unlink()
        (tmp_path / "go").touch()
        job.result()

        expect(tab.frame.locator(".headline")).to_contain_text("It covers steps 0 to 63 of 2 ranks.")
        expect(tab.heading).to_have_text("The ranks drift apart after step 40.")
        expect(tab.card("Learning rate").locator(".mark").first).to_have_text("unsynced-gradients")
        assert max(entry.stat().st_size for entry in cache.iterdir()) < largest_bytes
