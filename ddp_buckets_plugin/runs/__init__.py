"""From a logdir to runs: files, the cache, processes and threads."""
