"""The account of memory in sentences."""
