"""What a logdir holds: its files, which of them make a run, and which traces make a window."""
