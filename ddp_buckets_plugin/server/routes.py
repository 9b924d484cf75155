"""What each route answers. All are GET; a run that is still loading answers 202 with its progress."""

import atexit
import logging
import math
import threading
from importlib.resources import files

import msgspec
from msgspec import Struct
from tensorboard.backend import http_util
from werkzeug import Request, Response

from ddp_buckets_plugin.errors import DdpBucketsError, InputError, UsageError
from ddp_buckets_plugin.loading.workers import default_jobs
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.render.exports import Export, export
from ddp_buckets_plugin.report import queries
from ddp_buckets_plugin.report.queries import AnalysedRun, Params
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.comparison import TbProfilerTable
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.schema.status import RunListing
from ddp_buckets_plugin.server.catalog import Catalog
from ddp_buckets_plugin.server.store import StillLoadingError, Store, Task, UnknownRunError
from ddp_buckets_plugin.tb_profiler.table import tb_profiler_table

logger = logging.getLogger(__name__)
_FIRST_SCAN_PATIENCE_S = 2.0
_STATUSES = ((UnknownRunError, 404), (UsageError, 400), (InputError, 422), (DdpBucketsError, 500))


class Routes:
    def __init__(self, catalog: Catalog, logdir: str, flags: object) -> None:
        self._catalog = catalog
        self._logdir = logdir
        self._store = Store(catalog, _limits(flags), getattr(flags, "ddp_buckets_jobs", None) or default_jobs())
        # torch-tb-profiler takes five times a trace's size in memory, so its tables are made one at a time.
        self._peer_lock = threading.Lock()
        atexit.register(self._store.close)

    def respond(self, route: str, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            response = error_response(request, "Only GET is allowed.", 405)
            response.allow.update(("GET", "HEAD"))
            return response
        try:
            if route == "index.js":
                return bundle_response(request)
            if route == "export":
                return download_response(request, self._export(request.args))
            return json_response(request, self._answer(route, request.args))
        except StillLoadingError as loading:
            return json_response(request, loading.progress, 202)
        except queries.RefusedValueError as error:
            return error_response(request, str(error), 400, parameter=error.parameter)
        except DdpBucketsError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return error_response(request, str(error), status)
        except Exception as error:
            logger.exception("The route %s failed", route)
            subject = " of ".join(filter(None, (route, request.args.get("run"))))
            return error_response(request, f"Could not work out {subject}: {type(error).__name__}: {error}", 500)

    def _answer(self, route: str, params: Params) -> Struct:
        match route:
            case "runs":
                return self._listing(params)
            case "run":
                return queries.answer_run(self._report("run", params), params)
            case "compare":
                report = self._report("run", params)
                return compare_runs(self._report("base", params), report)
            case "peer":
                return self._peer(params)
            case _:
                return queries.answer(route, self._analysed("run", params), params)

    def _listing(self, params: Params) -> RunListing:
        self._catalog.wait_for_first_scan(_FIRST_SCAN_PATIENCE_S)
        if queries.switch(params, "rescan"):
            self._store.rescan()
        if queries.switch(params, "summaries"):
            self._store.summarise_all()
        scanning = self._catalog.scanning
        undecided, runs = self._store.undecided, tuple(self._store.entries())
        scanning |= undecided and not runs
        return RunListing(logdir=self._logdir, scanning=scanning, runs=runs, errors=self._catalog.errors)

    def _peer(self, params: Params) -> TbProfilerTable:
        task = self._task("run", params, with_traces=False)
        report = task.report
        assert report
        if not report.traced:
            raise UsageError(f"No trace of {report.name} could be read.")
        ranks = (queries.asked_rank(report, params), report.buckets.rank, report.ranks[0].rank)
        with self._peer_lock:
            return tb_profiler_table(
                task.request.files.location, report, next(rank for rank in ranks if rank is not None)
            )

    def _export(self, params: Params) -> Export:
        analysed = self._analysed("run", params)
        base = self._analysed("base", params) if params.get("base") else None
        return export(params.get("format", ""), analysed, base, params.get("table") or None, params)

    def _report(self, role: str, params: Params) -> RunReport:
        report = self._task(role, params, with_traces=False).report
        assert report
        return report

    def _analysed(self, role: str, params: Params) -> AnalysedRun:
        analysed = self._task(role, params, with_traces=True).analysed
        assert analysed
        return analysed

    def _task(self, role: str, params: Params, *, with_traces: bool) -> Task:
        name = params.get(role)
        if not name:
            raise UsageError(f"`{role}` must name a run.")
        key = "window" if role == "run" else "base_window"
        window = params[key] if "@" in params.get(key, "") else queries.integer(params, key)
        assumptions = queries.assumptions_in(params, "" if role == "run" else "base_")
        return self._store.loaded(name, window, assumptions, with_traces=with_traces)


def _limits(flags: object) -> Limits:
    def limit(name: str, unit: int, default: int) -> int:
        value: float | None = getattr(flags, f"ddp_buckets_max_{name}", None)
        return default if value is None else math.ceil(value * unit)

    usual = Limits()
    return Limits(
        trace_bytes=limit("trace_gib", GIB, usual.trace_bytes),
        event_bytes=limit("event_mib", MIB, usual.event_bytes),
        nesting=limit("nesting", 1, usual.nesting),
    ).with_side_files(limit("side_file_mib", MIB, 0) or None)


def json_response(request: Request, body: object, status: int = 200) -> Response:
    """TensorBoard's own JSON encoder would turn NaN into a string."""
    response: Response = http_util.Respond(request, msgspec.json.encode(body), "application/json", code=status)
    return response


def error_response(request: Request, message: str, status: int, **details: str) -> Response:
    return json_response(request, {"error": message.encode("utf-8", "backslashreplace").decode(), **details}, status)


def bundle_response(request: Request) -> Response:
    bundle = (files("ddp_buckets_plugin") / "static" / "index.js").read_bytes()
    response: Response = http_util.Respond(request, bundle, "text/javascript")
    return response


def download_response(request: Request, export: Export) -> Response:
    disposition = f'attachment; filename="{export.file_name}"'
    response: Response = http_util.Respond(
        request, export.body, export.media_type, headers=[("Content-Disposition", disposition)]
    )
    return response
