"""Flower's records and grid, its strategies in fedsim's loop, and fedsim's strategies in its loop."""
