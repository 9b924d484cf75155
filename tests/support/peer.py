"""torch-tb-profiler for tests. It is kept off the import path, where every TensorBoard would start it."""

import importlib.util
import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix) / "peer"


def use_peer(monkeypatch):
    """Make it importable here and in the processes that the test starts, or skip the test."""
    if (FOLDER / "torch_tb_profiler").is_dir():
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=":")
    if importlib.util.find_spec("torch_tb_profiler") is None:
        pytest.skip(f"torch-tb-profiler is neither installed nor in {FOLDER}")
