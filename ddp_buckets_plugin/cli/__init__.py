"""The ddp-buckets command, one module for each subcommand."""
