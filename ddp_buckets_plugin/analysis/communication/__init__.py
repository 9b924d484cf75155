"""Collectives across ranks: time, overlap, bandwidth and who arrives last."""
