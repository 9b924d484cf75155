"""The recorder's record, as it is stored inside a trace."""
