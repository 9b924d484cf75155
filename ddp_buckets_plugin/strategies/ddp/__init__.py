"""DDP: which gradients travelled together, and which its rule says should."""
