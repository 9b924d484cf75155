"""From a logdir to analysed runs: files, processes, threads and the cache."""
