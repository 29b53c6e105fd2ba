"""Aggregation that a minority of bad clients cannot drag far."""
