"""Which gradients travelled together, and which DDP's rule says should."""
