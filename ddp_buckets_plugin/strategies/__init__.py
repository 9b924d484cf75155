"""The ways of keeping ranks in step. Each recognises itself in a trace, and gives the same neutral result."""
