"""The tab as TensorBoard sees it. The readers and analyses load with the first request, not with TensorBoard."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from ddp_buckets_plugin.loading.logdir.files import Logdir, printable
from ddp_buckets_plugin.loading.logdir.storage import absolute, parse_logdir_spec
from ddp_buckets_plugin.server.catalog import Catalog

if TYPE_CHECKING:
    from ddp_buckets_plugin.server.routes import Routes

ROUTES = (
    "index.js",
    "runs",
    "run",
    "timeline",
    "ranks_timeline",
    "arrivals",
    "memory_curve",
    "balance",
    "plan",
    "compare",
    "peer",
    "export",
)


class DdpBucketsPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "ddp_buckets"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._flags = context.flags
        spec = getattr(context.flags, "logdir_spec", None) or ""
        logdirs = [Logdir(absolute(context.logdir))] if context.logdir else parse_logdir_spec(spec)
        self._logdir = printable(context.logdir or spec)
        self._catalog = Catalog(logdirs)
        self._routes: Routes | None = None
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        """Every tab waits for this answer, and after a no the tab stays hidden. So it errs towards yes, at once."""
        catalog = self._catalog
        # The tab is also where a missing package or credential is named.
        return catalog.scanning or bool(catalog.runs) or catalog.remote_failed

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="DDP Buckets")

    def get_plugin_apps(self) -> dict[str, Callable[..., object]]:
        return {f"/{route}": Request.application(partial(self._serve, route)) for route in ROUTES}

    def _serve(self, route: str, request: Request) -> Response:
        with self._lock:
            if self._routes is None:
                from ddp_buckets_plugin.server.routes import Routes

                self._routes = Routes(self._catalog, self._logdir, self._flags)
        return self._routes.respond(route, request)
