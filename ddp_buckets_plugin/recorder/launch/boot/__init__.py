"""This folder goes first on the `PYTHONPATH` of a job, so it must hold no module but the one."""
