"""The git commit of the training script's checkout, from git's own files: training machines may have no git."""

import os
import sys
from pathlib import Path

from ddp_buckets_plugin.model.record import COMMIT_PATTERN

#: GitHub Actions, GitLab, Buildkite, CircleCI, Azure Pipelines, Bitbucket and Jenkins.
_CI_VARIABLES = (
    "GITHUB_SHA",
    "CI_COMMIT_SHA",
    "BUILDKITE_COMMIT",
    "CIRCLE_SHA1",
    "BUILD_SOURCEVERSION",
    "BITBUCKET_COMMIT",
    "GIT_COMMIT",
)
#: As many symbolic references as git follows.
_MAX_DEPTH = 5


def script_commit() -> str | None:
    """The checkout comes before CI's variables, since a job may check out another commit than it was started for."""
    try:
        commit = checkout_commit(_script_folder())
    except (OSError, RuntimeError, TypeError, ValueError):
        commit = None
    candidates = (commit or "", *(os.environ.get(name, "").lower() for name in _CI_VARIABLES))
    return next(filter(COMMIT_PATTERN.fullmatch, candidates), None)


def _script_folder() -> Path:
    """An installed program or a notebook has no checkout of its own, so the working directory stands for it."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    folder = Path(file).resolve().parent if file else Path.cwd()
    is_installed = {"site-packages", "dist-packages"} & set(folder.parts) or folder == Path(sys.prefix, "bin").resolve()
    return Path.cwd() if is_installed else folder


def checkout_commit(folder: Path) -> str | None:
    own = next((marker for parent in (folder, *folder.parents) if (marker := parent / ".git").exists()), None)
    if own is None:
        return None
    if own.is_file():  # A worktree or a submodule.
        own = own.parent / _text(own).removeprefix("gitdir: ")
    common = own / _text(own / "commondir")
    value = _text(own / "HEAD")
    for _ in range(_MAX_DEPTH):
        if not value.startswith("ref: "):
            break
        name = value.removeprefix("ref: ")
        value = _text(own / name) or _text(common / name) or _packed(common, name)
    return value if COMMIT_PATTERN.fullmatch(value) else None


def _packed(common: Path, name: str) -> str:
    entries = (line.partition(" ") for line in _text(common / "packed-refs").splitlines())
    return next((commit for commit, _, reference in entries if reference == name), "")


def _text(file: Path) -> str:
    return os.fsdecode(file.read_bytes()).strip() if file.is_file() else ""
