"""The runs below a server's logdirs, kept up to date by a thread of its own."""

import logging
import threading
import time
from collections.abc import Sequence

from ddp_buckets_plugin.loading.cache import Cache, cache_folder
from ddp_buckets_plugin.loading.logdir.files import Logdir, RunFiles
from ddp_buckets_plugin.loading.logdir.storage import is_remote

logger = logging.getLogger(__name__)

_LEAST_PAUSE_S = 5.0
#: A logdir that is slow to list is listed less often, so that scanning takes about a twentieth of the time.
_PAUSE_PER_SCAN_TIME = 20
_LONGEST_PAUSE_S = 60.0
#: Opening a whole dataset slows every other thread, so the first request is answered before that.
_AFTER_QUICK_SCAN_S = 1.0


class Catalog:
    def __init__(self, logdirs: Sequence[Logdir]) -> None:
        #: By name: each run with its revision. A scan replaces the dictionary and never changes one.
        self.runs: dict[str, tuple[RunFiles, str]] = {}
        self.errors: tuple[str, ...] = ()
        self._logdirs = logdirs
        self._changed = threading.Condition()
        self._scans_begun = self._scans_ended = self._scans_wanted = 0
        self._closed = False
        threading.Thread(target=self._keep_scanning, name="ddp_buckets_scan", daemon=True).start()

    @property
    def scanning(self) -> bool:
        """True until the first scan has ended."""
        return self._scans_ended == 0

    @property
    def remote_failed(self) -> bool:
        return bool(self.errors) and any(is_remote(logdir.location) for logdir in self._logdirs)

    def find(self, name: str, is_window_named: bool) -> tuple[RunFiles, str, str] | None:
        """A link may name a folder that has become part of a run, or a run of which only a part is left."""
        runs = self.runs
        if name in runs:
            return *runs[name], ""
        for files, revision in runs.values():
            if folder := dict(files.parts).get(name):
                return files, revision, folder
        # Only a window's name makes sure that these are the same steps.
        below = (runs[other] for other in runs if is_window_named and other.startswith(f"{name}/"))
        return next(((files, revision, "") for files, revision in below), None)

    def wait_for_first_scan(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.scanning, timeout_s)

    def rescan(self, timeout_s: float) -> None:
        """Wait for a scan that begins after this call."""
        with self._changed:
            wanted = self._scans_wanted = self._scans_begun + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._scans_ended >= wanted, timeout_s)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _keep_scanning(self) -> None:
        # Imported on this thread, which TensorBoard's start does not wait for.
        from ddp_buckets_plugin.loading.logdir.discovery import Scanner

        scanner = Scanner(self._logdirs, Cache(cache_folder()))
        previous_s, is_quick = 0.0, True
        while not self._closed:
            with self._changed:
                self._scans_begun += 1
            started = time.monotonic()
            try:
                scan = scanner.scan(is_quick)
                self.runs, self.errors = {run.name: (run, run.revision) for run in scan.runs}, scan.errors
            except Exception as error:
                logger.exception("The scan for runs failed")
                self.errors = (f"The scan for runs failed: {type(error).__name__}: {error}",)
            scan_s, is_quick = time.monotonic() - started, False
            # One slow scan says little: the first also imports a bucket's client and connects.
            pause_s = min(max(_LEAST_PAUSE_S, _PAUSE_PER_SCAN_TIME * min(scan_s, previous_s)), _LONGEST_PAUSE_S)
            pause_s, previous_s = _AFTER_QUICK_SCAN_S if scanner.has_put_off else pause_s, scan_s
            with self._changed:
                self._scans_ended += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or self._scans_wanted > self._scans_begun, pause_s)
