"""Strategies under which a rank holds only its share of the parameters, the gradients or the optimizer state."""
