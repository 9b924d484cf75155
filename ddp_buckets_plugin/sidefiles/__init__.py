"""Readers of the other evidence in a run's folder, from bytes to the model."""
