"""Pure functions from the model to results: no files, clocks or threads."""
