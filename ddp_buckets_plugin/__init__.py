"""DDP Buckets: bucket layout, communication and per-rank memory from PyTorch profiler traces."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddp_buckets_plugin.schema.report import Report

__all__ = ["load"]


def load(
    logdir: str | os.PathLike[str],
    *,
    bucket_cap_mb: float | None = None,
    window: int | None = None,
    cache: bool = True,
) -> Report:
    """Return the report on every run below ``logdir``, as ``ddp-buckets report --json`` gives it.

    Args:
        logdir: A folder, one trace file, or an ``s3://`` or ``gs://`` URL.
        bucket_cap_mb: The cap that the job passed to DDP, for runs that did not record it.
        window: The profiling window, counted from 0. By default, the latest complete one.
        cache: Whether to read and fill the cache on disk.

    Raises:
        ddp_buckets_plugin.errors.InputError: ``logdir`` cannot be listed or holds no trace.
        ddp_buckets_plugin.errors.UsageError: A run has no such window, or the cap is negative.
    """
    # TensorBoard and training jobs import this package too, and should not pay for the readers.
    from ddp_buckets_plugin.loading.runs import LoadOptions, load_report
    from ddp_buckets_plugin.model.run import Assumptions

    options = LoadOptions(assumptions=Assumptions(bucket_cap_mb=bucket_cap_mb), window=window, use_cache=cache)
    return load_report(os.fspath(logdir), options)
