"""Whose memory is on each GPU."""
