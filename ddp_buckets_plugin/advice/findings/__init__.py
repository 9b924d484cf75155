"""Rules that turn a run's figures into advice, one module for each topic."""
