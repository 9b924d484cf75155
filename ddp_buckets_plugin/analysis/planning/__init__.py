"""What another setting or another split of the batch would do."""
