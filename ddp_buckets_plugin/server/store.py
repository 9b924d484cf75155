"""The server's runs: each loaded on a thread when it is asked for, the latest request first, and only a few kept."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from ddp_buckets_plugin.errors import DdpBucketsError, UsageError
from ddp_buckets_plugin.loading.cache import Cache, cache_folder
from ddp_buckets_plugin.loading.digest import DigestSource
from ddp_buckets_plugin.loading.logdir.files import RunFiles
from ddp_buckets_plugin.loading.runs import AnalysisError, NoTracesError, Request, analyse, cached_report, reanalyse
from ddp_buckets_plugin.loading.workers import WorkerPool
from ddp_buckets_plugin.model.run import Assumptions, Limits, WindowChoice
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.report.queries import AnalysedRun
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.schema.status import Progress, RunEntry, RunState
from ddp_buckets_plugin.server.catalog import Catalog

#: How long a request waits before it answers with progress.
_PATIENCE_S = 0.5
_RESCAN_PATIENCE_S = 5.0
_MOST_RUNNING = 4
_MOST_KEPT = 8
_MOST_KEPT_BYTES = 256 * MIB
#: A client polls more often than this, so a task that nobody asked for in that time is abandoned.
_ABANDONED_AFTER_S = 5.0
_Key = tuple[str, WindowChoice, Assumptions]
logger = logging.getLogger(__name__)


class UnknownRunError(UsageError):
    pass


class StillLoadingError(DdpBucketsError):
    def __init__(self, progress: Progress) -> None:
        super().__init__("The run is still loading.")
        self.progress = progress


class Task:
    """Its results are set once and may be read from any thread. Only the store starts it, under its lock."""

    def __init__(self, request: Request, revision: str) -> None:
        self.request = request
        self.revision = revision
        self.progress = Progress(files_done=0, files_total=len(request.files.all))
        #: When a client last asked for it. Files are read for the task that was asked for last.
        self.asked_at = -math.inf
        self.ended_at = -math.inf
        self.cancelled = False
        #: A cached report comes without the traces, which are loaded only when a view needs them.
        self.report: RunReport | None = None
        self.analysed: AnalysedRun | None = None
        #: The task of the run's previous revision, until this one has loaded.
        self.replaced: Task | None = None
        self.error: DdpBucketsError | None = None
        self.passing_failure = False
        #: Roughly what its traces take in memory.
        self.held_bytes = 0
        self._idle = threading.Event()
        self._idle.set()

    @property
    def running(self) -> bool:
        return not self._idle.is_set()

    def shows(self, choice: WindowChoice) -> bool:
        window = self.report.window if self.report else None
        names = [WindowChoice(window.index), WindowChoice(window.name)] if window else []
        return choice in (self.request.window, *names)

    def has_answer(self, *, with_traces: bool) -> bool:
        return (self.error or (self.analysed if with_traces else self.report)) is not None

    def wait(self, timeout_s: float | None) -> None:
        self._idle.wait(timeout_s)

    def start(self, load: Callable[[], None], on_end: Callable[["Task"], None]) -> None:
        self._idle.clear()
        threading.Thread(target=self._run, args=(load, on_end), name="ddp_buckets_load", daemon=True).start()

    def load(self, source: DigestSource, *, with_traces: bool) -> None:
        source = replace(source, on_progress=self._note_progress)
        self.report = self.report or cached_report(self.request, source)
        if with_traces or self.report is None:
            loaded = analyse(self.request, source, self.report)
            self.passing_failure = loaded.passing_failure
            self.held_bytes = loaded.analysed.evidence.run.held_bytes
            self.analysed, self.report = loaded.analysed, loaded.analysed.report

    def derive(self, other: AnalysedRun, files: RunFiles, source: DigestSource) -> None:
        """Share the traces of another task, which had ``files``."""
        loaded = reanalyse(other, files, self.request, replace(source, on_progress=self._note_progress))
        self.passing_failure, self.held_bytes = loaded.passing_failure, other.evidence.run.held_bytes
        self.analysed, self.report, self.replaced = loaded.analysed, loaded.analysed.report, None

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


class Store:
    def __init__(self, catalog: Catalog, limits: Limits, jobs: int) -> None:
        self._catalog = catalog
        self._limits = limits
        self._worker_count = jobs
        self._pool = WorkerPool(jobs)
        self._cache = Cache(cache_folder())
        self._lock = threading.RLock()
        self._tasks: dict[_Key, Task] = {}
        #: By revision: the entry of each run that has been read; None for a folder that proved to hold no trace.
        self._entries: dict[str, RunEntry | None] = {}
        self._to_retry: set[str] = set()
        self._retries: Counter[str] = Counter()
        self._summarising = False
        #: Whether each folder proved to be a run. That stands while a growing log is read again.
        self._is_run: dict[str, bool] = {}

    @property
    def undecided(self) -> bool:
        """Whether a folder of logs has yet to be read for the first time."""
        return any(files.tentative and name not in self._is_run for name, (files, _) in self._catalog.runs.items())

    def entries(self) -> Iterator[RunEntry]:
        with self._lock:
            loading = {task.revision for task in self._tasks.values() if task.running}
            entries = dict(self._entries)
        for files, revision in self._catalog.runs.values():
            if files.tentative and revision not in entries:
                self.summarise_all(only_tentative=True)
                if not self._is_run.get(files.name):
                    continue
            unread = _bare_entry(files, revision, "loading" if revision in loading else "unread")
            if entry := entries.get(revision, unread):
                # A retry can change the result though no file changed, and clients go by the revision.
                yield replace(entry, revision=f"{revision}.{self._retries[revision]}")

    def loaded(self, name: str, window: int | str | None, assumptions: Assumptions, *, with_traces: bool) -> Task:
        """Return the task that holds the run's report, or raise StillLoadingError, or the error that ended it."""
        files, revision, folder = self._look_up(name, window)
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            with self._lock:
                task = self._task(Request(files, WindowChoice(window, folder), assumptions), revision)
                task.asked_at = time.monotonic()
                self._forget_old_tasks()
                if not task.has_answer(with_traces=with_traces) and not task.running and self._make_room():
                    self._start(task, with_traces=with_traces)
            if task.error:
                raise type(task.error)(str(task.error))
            if task.has_answer(with_traces=with_traces):
                return task
            if not task.running or time.monotonic() >= deadline:
                raise StillLoadingError(task.progress)
            task.wait(deadline - time.monotonic())

    def rescan(self) -> None:
        """Look at the logdirs again, and give the files that failed for a passing reason another try."""
        self._catalog.rescan(_RESCAN_PATIENCE_S)
        with self._lock:
            self._tasks = {key: task for key, task in self._tasks.items() if not task.passing_failure}
            self._entries = {key: entry for key, entry in self._entries.items() if key not in self._to_retry}
            self._retries.update(self._to_retry)
            self._to_retry.clear()

    def summarise_all(self, only_tentative: bool = False) -> None:
        """Read the unread runs one by one, behind any that a client has open."""
        with self._lock:
            if not self._summarising:
                self._summarising = True
                summarise = partial(self._summarise, only_tentative)
                threading.Thread(target=summarise, name="ddp_buckets_summaries", daemon=True).start()

    def close(self) -> None:
        self._catalog.close()
        self._pool.close()

    def _look_up(self, name: str, window: int | str | None) -> tuple[RunFiles, str, str]:
        """Return a run, its revision, and the folder in it that has this name if the run does not.

        A name is only ever a key. It is never joined to a path.
        """
        if not (found := self._catalog.find(name, is_window_named=isinstance(window, str))):
            self._catalog.rescan(_RESCAN_PATIENCE_S)
        if found := found or self._catalog.find(name, is_window_named=isinstance(window, str)):
            return found
        if self._catalog.scanning:
            raise StillLoadingError(Progress(files_done=0, files_total=0))
        raise UnknownRunError(f"There is no run named {name!r} in the logdir. It is gone, or has not arrived yet.")

    def _task(self, request: Request, revision: str) -> Task:
        # The tab names the window as soon as it has seen it, and that must not load it again.
        for other in self._tasks.values():
            is_alike = other.revision == revision and other.request.assumptions == request.assumptions
            if is_alike and other.shows(request.window) and other.report and not other.cancelled:
                return other
        key = request.files.name, request.window, request.assumptions
        old = self._tasks.get(key)
        # A history may grow faster than it is read, so a task that is under way gets to give its answer.
        if (
            old
            and not old.cancelled
            and (old.revision == revision or (old.running and _same_traces(old.request, request)))
        ):
            return old
        task = self._tasks[key] = Task(request, revision)
        if old:
            old.cancelled, task.replaced = True, old if old.analysed else old.replaced
        return task

    def _make_room(self) -> bool:
        """Whether another task may start, if need be in place of an abandoned one."""
        running = sorted((task for task in self._tasks.values() if task.running), key=lambda task: task.asked_at)
        running = [task for task in running if not task.cancelled]
        if len(running) < _MOST_RUNNING:
            return True
        running[0].cancelled = time.monotonic() - running[0].asked_at > _ABANDONED_AFTER_S
        return running[0].cancelled

    def _start(self, task: Task, *, with_traces: bool) -> None:
        digester = partial(self._pool.read, urgency=lambda: task.asked_at)
        source = DigestSource(cache=self._cache, digester=digester, limits=self._limits, jobs=self._worker_count)
        for other in (*self._tasks.values(), *filter(None, [task.replaced])):
            same_traces = _same_traces(other.request, task.request) and other.shows(task.request.window)
            if same_traces and other.analysed and not other.passing_failure:
                task.start(partial(task.derive, other.analysed, other.request.files, source), self._note_end)
                return
        task.replaced = None
        task.start(partial(task.load, source, with_traces=with_traces), self._note_end)

    def _note_end(self, task: Task) -> None:
        with self._lock:
            if task.request == Request(task.request.files) and task.has_answer(with_traces=False):
                current = {revision for _, revision in self._catalog.runs.values()}
                self._entries = {revision: self._entries[revision] for revision in current & self._entries.keys()}
                self._entries[task.revision] = _entry(task)
                self._is_run[task.request.files.name] = self._entries[task.revision] is not None
                if task.passing_failure:
                    self._to_retry.add(task.revision)
            self._forget_old_tasks()

    def _forget_old_tasks(self) -> None:
        """The two latest stay whatever their size, since a comparison needs both, and so do those in use."""
        now, held_bytes = time.monotonic(), 0
        for position, (key, task) in enumerate(sorted(self._tasks.items(), key=lambda item: -item[1].asked_at)):
            held_bytes += task.held_bytes
            is_surplus = position >= _MOST_KEPT or (position >= 2 and held_bytes > _MOST_KEPT_BYTES)
            in_use = task.running or (
                task.asked_at > 0 and now - max(task.asked_at, task.ended_at) < _ABANDONED_AFTER_S
            )
            if is_surplus and not in_use:
                del self._tasks[key]

    def _summarise(self, only_tentative: bool) -> None:
        try:
            for name in list(self._catalog.runs):
                with self._lock:
                    found = self._catalog.runs.get(name)
                    if found is None or found[1] in self._entries or (only_tentative and not found[0].tentative):
                        continue
                    task = self._task(Request(found[0]), found[1])
                    if not task.running:
                        self._start(task, with_traces=False)
                task.wait(None)
        finally:
            self._summarising = False


class _CancelledError(Exception):
    pass


def _same_traces(one: Request, other: Request) -> bool:
    """Without a trace, the logs decide whether there is a run at all."""
    first, second = (
        replace(files, histories=(), side_files=() if files.traces else files.side_files)
        for files in (one.files, other.files)
    )
    return first == second


def _bare_entry(files: RunFiles, revision: str, state: RunState) -> RunEntry:
    file_count = len(files.traces or files.side_files or files.histories)
    return RunEntry(name=files.name, file_count=file_count, revision=revision, state=state)


def _entry(task: Task) -> RunEntry | None:
    if isinstance(task.error, NoTracesError):
        return None
    entry, report = _bare_entry(task.request.files, task.revision, "ready"), task.report
    if report is None:
        return replace(entry, state="failed", error=str(task.error))
    return replace(
        entry,
        strategy=report.strategy,
        world_size=report.world_size,
        simulated=report.simulated,
        summary=report.summary,
    )
