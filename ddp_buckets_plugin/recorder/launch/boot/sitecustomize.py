"""Python runs this as each process of a launched job starts, whatever its release and whatever it has installed."""

import contextlib
import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.normpath(os.path.join(_FOLDER, "..", "..", ".."))


def _run_hidden_sitecustomize() -> None:
    """Step aside, and import the one that would have run. Python reports its errors as it would have."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


def _arm() -> None:
    # The variables are those of options.py, which an old Python cannot import.
    if "PYTHON_DDP_BUCKETS_OPTIONS" not in os.environ:
        return
    with contextlib.suppress(KeyError, OSError):
        release = ".".join(map(str, sys.version_info[:2]))
        open(os.path.join(os.environ["PYTHON_DDP_BUCKETS_SCRATCH"], "python-" + release), "a").close()
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    # Load the package by its path. Adding our site-packages to sys.path could hide packages of the job.
    name = os.path.basename(_PACKAGE)
    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
    if name not in sys.modules and spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    importlib.import_module(name + ".recorder.hook").arm()


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _arm()
