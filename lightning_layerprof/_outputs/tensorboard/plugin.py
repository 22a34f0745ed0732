"""The "Layers" tab. TensorBoard imports this at every start, and stops if that fails, so the rest is imported late."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

from tensorboard import plugin_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

_log = logging.getLogger(__name__)
_TYPES = {"js": "text/javascript", "css": "text/css", "json": "application/json"}


def _respond(content: str, kind: str, status: int = 200) -> Response:
    return Response(content, status, {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}, _TYPES[kind])


class LayersPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """Adds the Layers tab to TensorBoard, and serves its scripts and data."""

    plugin_name = "layerprof"

    def __init__(self, context: Any) -> None:
        self._context = context

    def frontend_metadata(self) -> Any:
        """Returns the tab's name, and the script that draws it."""
        return base_plugin.FrontendMetadata(es_module_path="/web/tab.js", tab_name="Layers")

    def is_active(self) -> bool:
        """Returns whether any run has a saved profile."""
        try:
            return bool(self._runs({}).list())
        except Exception:
            _log.warning("The Layers tab could not look for profiles", exc_info=True)
            return False

    def get_plugin_apps(self) -> dict[str, Callable[..., Iterable[bytes]]]:
        """Returns the WSGI application for each of the tab's routes."""
        routes = {"/web/*": self._serve_asset, "/runs": self._serve_runs, "/view": self._serve_view}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _runs(self, environ: dict[str, Any]) -> Any:
        from .saved_runs import SavedRuns

        context = self._context
        listed = context.data_provider.list_runs(
            plugin_util.context(environ), experiment_id=plugin_util.experiment_id(environ)
        )
        return SavedRuns(context.logdir or context.flags.logdir_spec, [run.run_name for run in listed])

    def _serve_asset(self, request: Request) -> Response:
        from ..web.report import assets

        name, files = request.path.rpartition("/")[2], assets()
        if name not in files:
            return Response(status=404)
        return _respond(files[name], name.rpartition(".")[2])

    def _serve_runs(self, request: Request) -> Response:
        return _respond(json.dumps(self._runs(request.environ).list()), "json")

    def _serve_view(self, request: Request) -> Response:
        try:
            view = self._runs(request.environ).view(
                *(request.args.get(name, "") for name in ("run", "rank", "stage", "baseline"))
            )
        except (OSError, ValueError) as error:
            return _respond(json.dumps({"notes": [str(error)]}), "json", 400)
        return _respond(json.dumps(view, separators=(",", ":"), allow_nan=False), "json")
