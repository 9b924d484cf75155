"""The launcher's history of a whole job. It uses no profiler and no collective, and never waits for a GPU."""
