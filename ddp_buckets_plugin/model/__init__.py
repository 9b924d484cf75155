"""Frozen data that the readers produce and the analyses consume.

Times are microseconds after the origin of the trace that they come from. They are comparable within one trace only.
"""
