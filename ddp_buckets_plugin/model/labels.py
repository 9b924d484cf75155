"""The ranges that the recorder adds to a trace. Readers leave out everything from the first of them on."""

#: The recorder reads the weights after the last step, while the profiler still runs.
RECORDER_LABEL = "DDP Buckets: fingerprints"
#: Follows the last whole step of a launcher's window.
UNFINISHED_LABEL = "DDP Buckets: after the last whole step"
