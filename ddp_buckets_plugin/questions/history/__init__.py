"""What the history shows of the whole job."""
