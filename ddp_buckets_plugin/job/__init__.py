"""The ranks together: their processes, their matched calls, the step table and the link."""
