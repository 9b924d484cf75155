"""What a job would allocate under other settings, and whether that fits its GPUs."""
