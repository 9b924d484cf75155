"""One rank's memory: its allocator's blocks, what each is, and its peak."""
