"""DDP Buckets: bucket layout, communication and per-rank memory from PyTorch profiler traces."""
