"""Measurements of the speed, size and accuracy that the docs state. Run them from the checkout."""
