"""torch-tb-profiler's table beside ours, where that package is installed."""
