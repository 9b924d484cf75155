"""Logdirs in object stores, through fsspec. Its back ends raise errors of their own, which end here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir.files import StoredFile

_BLOCK_BYTES = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "updated", "last_modified", "created")

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CREDENTIALS = {
    "s3fs": "Set `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, or `AWS_PROFILE`, to credentials that may read it.",
    "gcsfs": "Set `GOOGLE_APPLICATION_CREDENTIALS`, or run `gcloud auth application-default login`.",
}
_SIGNS_OF_REFUSAL = ("credential", "anonymous caller", "forbidden", "profilenotfound", "permissionerror", "token")


def list_remote(url: str) -> list[StoredFile]:
    with _explained(url):
        filesystem, path = _connect(url)
        found = filesystem.find(path, detail=True)
        if not found:
            # An empty answer is all that a search gives for a bucket that is absent or forbidden.
            filesystem.ls(path)
    prefix = path.rstrip("/") + "/"
    return [
        StoredFile(
            name=key.rpartition("/")[2] if key == path else key.removeprefix(prefix),
            location=filesystem.unstrip_protocol(key),
            size_bytes=details.get("size") or 0,
            version=":".join(str(details[name]) for name in _VERSION_KEYS if name in details),
        )
        for key, details in found.items()
        if details["type"] == "file" and not key.endswith("/")
    ]


@contextmanager
def open_remote(url: str) -> Iterator[BinaryIO]:
    with _explained(url):
        filesystem, path = _connect(url)
        stream = filesystem.open(path, "rb", block_size=_BLOCK_BYTES)
    with stream:
        yield stream


def remote_start(url: str, size_bytes: int) -> bytes:
    with _explained(url):
        filesystem, path = _connect(url)
        return bytes(filesystem.cat_file(path, start=0, end=size_bytes))


def _connect(url: str) -> tuple[Any, str]:
    # With its listings cached, fsspec would never see a file that arrives later.
    options: dict[str, object] = {"use_listings_cache": False}
    # TensorBoard's own variable, so that one setting serves both.
    endpoint = os.environ.get("S3_ENDPOINT")
    if endpoint and _package(url) == "s3fs":
        options["endpoint_url"] = endpoint
    filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem, path


def _package(url: str) -> str | None:
    return _PACKAGES.get(url.partition("://")[0])


@contextmanager
def _explained(url: str) -> Iterator[None]:
    package = _package(url)
    try:
        yield
    except ImportError as error:
        remedy = f"the package {package}: run `pip install {package}`." if package else f"another package: {error}"
        raise InputError(f"Reading {url} needs {remedy}") from None
    except FileNotFoundError:
        raise InputError(f"Cannot read {url}: it does not exist.") from None
    except Exception as error:
        message = f"Cannot read {url}: {str(error).rstrip('.') or type(error).__name__}."
        if package and any(sign in repr(error).lower() for sign in _SIGNS_OF_REFUSAL):
            message += f" {_CREDENTIALS[package]}"
        raise InputError(message) from None
