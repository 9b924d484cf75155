"""Judging runs: what changed between two, and the gates of ``check``. Only reports are read, so saved ones serve."""
