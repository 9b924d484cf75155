"""What `ddp-buckets run` shares with the processes of its job. Each of them loads it, so it is all standard library."""
