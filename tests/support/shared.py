"""Public data, which lives beside the checkout and is never part of it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
DATA = SHARED / "data"

needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="the public data in ../shared is absent")


def shared_names(folder, pattern="*/"):
    """Names to parametrize over. Without the data there is one, so that the test shows as skipped."""
    paths = (DATA / folder).glob(pattern)
    return sorted(path.name for path in paths if path.is_dir() or not pattern.endswith("/")) or ["absent"]
