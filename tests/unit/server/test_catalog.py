import threading
import time

from ddp_buckets_plugin.loading.logdir.discovery import Scanner
from ddp_buckets_plugin.loading.logdir.files import Logdir
from ddp_buckets_plugin.server import catalog


def test_a_slow_first_scan_does_not_put_off_the_second(tmp_path, monkeypatch):
    scans, scan = threading.Semaphore(0), Scanner.scan

    def slow_scan(scanner, is_quick):
        time.sleep(0.1)
        scans.release()
        return scan(scanner, is_quick)

    monkeypatch.setattr(Scanner, "scan", slow_scan)
    monkeypatch.setattr(catalog, "_LEAST_PAUSE_S", 0.0)
    monkeypatch.setattr(catalog, "_PAUSE_PER_SCAN_TIME", 600)
    runs = catalog.Catalog([Logdir(str(tmp_path))])
    try:
        assert [scans.acquire(timeout=10) for _ in range(2)] == [True, True]
        # Two slow scans do show a slow logdir.
        assert not scans.acquire(timeout=0.3)
    finally:
        runs.close()
