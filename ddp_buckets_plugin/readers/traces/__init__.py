"""Profiler traces, from bytes to the model. Kineto's names and keys appear only here."""
