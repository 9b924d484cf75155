"""What `ddp-buckets run` does around a job, and what it shares with the job's processes.

Those may run in another environment, so this folder uses only the standard library.
"""
