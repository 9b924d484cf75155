"""What other settings would do, by replaying the run."""
