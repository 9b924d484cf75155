"""The open tab follows a real job that writes its traces to a disk and to S3, with no reload and no click."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import boto3
import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_texts, opened_tab
from tests.support.gloo import run_ranks
from tests.support.live_job import train
from tests.support.s3 import running_moto, use_only_moto
from tests.support.tensorboard import running_tensorboard, wait_for


@pytest.mark.thorough
def test_the_tab_follows_the_ranks_and_windows_of_a_running_job(browser, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    logdir, gates = tmp_path / "logs", tmp_path / "gates"
    logdir.mkdir()
    gates.mkdir()

    def let_write(*names):
        for name in names:
            (gates / name).touch()

    with ExitStack() as stack:
        endpoint = stack.enter_context(running_moto())
        use_only_moto(endpoint, monkeypatch, tmp_path)
        boto3.session.Session().client("s3", endpoint_url=endpoint).create_bucket(Bucket="live")
        job = stack.enter_context(ThreadPoolExecutor()).submit(run_ranks, train, 2, logdir, endpoint, gates)
        # After a failure the job must still come to its end.
        stack.callback(let_write, "rank0-step5", "rank1-step5", "rank0-step10", "rank1-step10")
        tabs = []
        for location in (logdir, "s3://live/logs"):
            url = stack.enter_context(running_tensorboard("--logdir", location, "--ddp_buckets_jobs=1"))
            tabs.append(stack.enter_context(opened_tab(browser, url)))
            expect(tabs[-1].heading).to_have_text("No profiler traces yet")

        let_write("rank0-step5")
        wait_for(lambda: any(logdir.glob("job/*")) or (job.done() and job.result()))
        for tab in tabs:
            expect(tab.frame.locator(".headline")).to_contain_text("job · 1 of 2 ranks · gloo")
            expect(tab.card("Problems with the run's files")).to_contain_text("missing ranks")

        let_write("rank1-step5", "rank0-step10", "rank1-step10")
        job.result()
        for tab in tabs:
            # The page keeps its window, and offers the later one.
            expect(tab.frame.get_by_label("Profiling window").locator("option:checked")).to_contain_text("0: steps")
            tab.frame.get_by_role("link", name="Show the latest, window 1").click()
            expect(tab.frame.get_by_label("Profiling window").locator("option:checked")).to_have_text("1: steps 8–9")
            expect(tab.frame.locator(".headline")).to_contain_text("job · 2 ranks")
            # The card has the second title if the job's host was kept waiting.
            expect(tab.card("Backward pass").or_(tab.card("One step"))).to_contain_text(re.compile("step [89]"))
            expect(tab.frame.locator(".banner")).to_have_count(0)
            # Two steps, each with one bucket of 512 x 512 floats.
            assert cell_texts(tab.card("Communication Operations Stats"), "gloo:all_reduce")[1:3] == ["2", "2.0 MiB"]
