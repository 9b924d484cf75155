"""Puts the analyses and findings of a run together."""
