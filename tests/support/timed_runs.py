"""The recorded runs of ``timed_jobs.py``, and what was planted in them. Reading them needs no torch."""

from pathlib import Path

TIMED_RUNS = Path(__file__).parents[1] / "fixtures" / "timed"
#: In each run of ``delays``, one of four ranks sleeps this long in every step.
DELAY_S = 0.4
SLOW_RANKS = {"input": 2, "forward": 0, "backward": 3, "optimizer": 1}
