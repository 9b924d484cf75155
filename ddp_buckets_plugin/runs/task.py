"""The loading of one run for the server, on a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from ddp_buckets_plugin.errors import DdpBucketsError
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.runs.analysing import AnalysisError, Request, analyse, cached_report, reanalyse
from ddp_buckets_plugin.runs.source import Source
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.schema.status import Progress

logger = logging.getLogger(__name__)

_ROW_BYTES = 32
#: A collective, or a gradient with what is recovered about it, is an object rather than a row.
_OBJECT_BYTES = 300


class _CancelledError(Exception):
    pass


class Task:
    """Its results are set once and may be read from any thread. Only the store starts it, under its lock."""

    def __init__(self, request: Request, revision: str) -> None:
        self.request = request
        self.revision = revision
        self.progress = Progress(files_done=0, files_total=len(request.files.traces))
        #: When a client last asked for it. Files are read for the task that was asked for last.
        self.asked_at = -math.inf
        self.ended_at = -math.inf
        self.cancelled = False
        #: A cached report comes without the traces, which are loaded only when a view needs them.
        self.report: RunReport | None = None
        self.analysed: AnalysedRun | None = None
        self.error: DdpBucketsError | None = None
        self.passing_failure = False
        #: Roughly what its traces take in memory.
        self.held_bytes = 0
        self._idle = threading.Event()
        self._idle.set()

    @property
    def running(self) -> bool:
        return not self._idle.is_set()

    def has_answer(self, *, with_traces: bool) -> bool:
        return (self.error or (self.analysed if with_traces else self.report)) is not None

    def wait(self, timeout_s: float | None) -> None:
        self._idle.wait(timeout_s)

    def start(self, load: Callable[[], None], on_end: Callable[["Task"], None]) -> None:
        self._idle.clear()
        threading.Thread(target=self._run, args=(load, on_end), name="ddp_buckets_load", daemon=True).start()

    def load(self, source: Source, *, with_traces: bool) -> None:
        source = replace(source, on_progress=self._note_progress)
        self.report = self.report or cached_report(self.request, source)
        if with_traces or self.report is None:
            outcome = analyse(self.request, source, self.report)
            self.passing_failure = outcome.passing_failure
            self.held_bytes = _estimate_bytes(outcome.analysed.evidence.run)
            self.analysed, self.report = outcome.analysed, outcome.analysed.report

    def derive(self, other: AnalysedRun) -> None:
        """Share the traces of a task that differs only in its assumptions."""
        self.analysed = reanalyse(other, self.request.assumptions)
        self.report = self.analysed.report
        self.held_bytes = _estimate_bytes(other.evidence.run)

    def _note_progress(self, progress: Progress) -> None:
        if self.cancelled:
            raise _CancelledError
        self.progress = progress

    def _run(self, load: Callable[[], None], on_end: Callable[["Task"], None]) -> None:
        name = self.request.files.name
        try:
            load()
        except _CancelledError:
            pass
        except DdpBucketsError as error:
            # Its traceback would keep the run's traces alive.
            self.error = type(error)(str(error))
        except Exception as error:
            logger.exception("Loading %r failed", name)
            self.error = AnalysisError(f"Loading {name} failed: {type(error).__name__}: {error}")
            self.passing_failure = True
        finally:
            self.ended_at = time.monotonic()
            on_end(self)
            self._idle.set()


def _estimate_bytes(run: Run) -> int:
    return sum(
        _ROW_BYTES * (len(trace.compute.start_us) + len(trace.reducer.start_us) + len(trace.allocations.time_us))
        + _OBJECT_BYTES * (len(trace.collectives) + len(trace.gradients.start_us))
        for trace in run.traces.values()
    )
