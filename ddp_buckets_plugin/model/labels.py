"""The ranges that the recorder adds to a trace. Readers leave out everything from the first of them on."""

#: The recorder reads the weights after the last step, while the profiler still runs.
RECORDER_LABEL = "DDP Buckets: fingerprints"
#: Follows the last whole step of a launcher's window.
UNFINISHED_LABEL = "DDP Buckets: after the last whole step"
#: The first key of the launcher's record of how a job ended. It holds the format's version.
ENDING_KEY, ENDING_VERSION = "ddp_buckets_ending", 1
#: A launcher writes that record at least this often while its job runs.
HEARTBEAT_S = 120
