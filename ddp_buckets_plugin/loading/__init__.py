"""From a run's files to its report: workers, the cache and saved reports."""
