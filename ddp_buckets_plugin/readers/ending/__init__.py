"""Readers of what tells how a job ended.

``frames``, ``errors`` and ``calls`` also run inside the job, so they use only the standard library. They give plain
data in the shape of ``model/ending.py``.
"""
