"""HTTP responses. TensorBoard's own JSON encoder would turn NaN into a string, so the bodies are made here."""

import re
from importlib.resources import files
from urllib.parse import quote

import msgspec
from tensorboard.backend import http_util
from werkzeug import Request, Response

from ddp_buckets_plugin.render.exports import Export


def json_response(request: Request, body: object, status: int = 200) -> Response:
    response: Response = http_util.Respond(request, msgspec.json.encode(body), "application/json", code=status)
    return response


def error_response(request: Request, message: str, status: int) -> Response:
    return json_response(request, {"error": message.encode("utf-8", "backslashreplace").decode()}, status)


def bundle_response(request: Request) -> Response:
    bundle = (files("ddp_buckets_plugin") / "static" / "index.js").read_bytes()
    response: Response = http_util.Respond(request, bundle, "text/javascript")
    return response


def download_response(request: Request, export: Export) -> Response:
    # File names come from run names, which may hold quotes, line breaks or any script.
    plain_name = re.sub(r"[^A-Za-z0-9._-]", "_", export.file_name)
    disposition = f"attachment; filename=\"{plain_name}\"; filename*=UTF-8''{quote(export.file_name, safe='')}"
    response: Response = http_util.Respond(
        request, export.body, export.media_type, headers=[("Content-Disposition", disposition)]
    )
    return response
