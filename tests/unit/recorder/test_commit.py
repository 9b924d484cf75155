"""The commit is read from repositories that git itself made, and compared with git's answer."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ddp_buckets_plugin.recorder.commit import script_commit

FROM_CI = "ab" * 20


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


@pytest.fixture
def commit_of(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.chdir(tmp_path)

    def commit_of(script):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=script and str(script)))
            return script_commit()

    return commit_of


def checkout(folder, *options):
    git(folder.parent, "init", *options, folder.name)
    for message in ("first", "second"):
        git(folder, "commit", "--allow-empty", "-m", message)
    return folder


@pytest.mark.parametrize(
    ("commands", "folder"),
    [
        ([], "."),
        (["pack-refs --all"], "."),
        (["pack-refs --all", "commit --allow-empty -m third"], "."),
        (["checkout --detach HEAD~"], "."),
        (["checkout -b topic/tête HEAD~"], "."),
        (["worktree add -b other inner HEAD~"], "inner"),
        (["worktree add -b other ../beside HEAD~", "pack-refs --all"], "../beside"),
        (["-c protocol.file.allow=always submodule add ./ part", "-C part checkout HEAD~"], "part"),
    ],
)
def test_the_commit_is_the_one_that_git_names(tmp_path, commit_of, commands, folder):
    top = checkout(tmp_path / "code")
    for command in commands:
        git(top, *command.split())
    os.environ["GITHUB_SHA"] = FROM_CI
    assert commit_of(top / folder / "jobs" / "train.py") == git(top / folder, "rev-parse", "HEAD")


def test_a_repository_of_sha_256_names_is_read(tmp_path, commit_of):
    top = checkout(tmp_path / "code", "--object-format=sha256")
    assert commit_of(top / "train.py") == git(top, "rev-parse", "HEAD")


@pytest.mark.parametrize("script", [None, "lib/site-packages/trainer/__main__.py"])
def test_an_installed_program_or_a_notebook_goes_by_the_working_directory(tmp_path, commit_of, script):
    os.chdir(checkout(tmp_path / "code"))
    assert commit_of(script and tmp_path / script) == git(".", "rev-parse", "HEAD")


@pytest.mark.parametrize("head", [None, b"ref: refs/heads/unborn", b"ref: HEAD", b"\xff\0", b"ref: a\0b"])
def test_without_a_readable_checkout_only_a_whole_name_from_ci_counts(tmp_path, commit_of, head):
    if head:
        (checkout(tmp_path / "code") / ".git" / "HEAD").write_bytes(head)
    os.environ["GITHUB_SHA"] = "/home/someone"
    assert commit_of(tmp_path / "code" / "train.py") is None
    os.environ["CI_COMMIT_SHA"] = FROM_CI
    assert commit_of(tmp_path / "code" / "train.py") == FROM_CI
