"""Findings, sentences and the lines of code to paste."""
