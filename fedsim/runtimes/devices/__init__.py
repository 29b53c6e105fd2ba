"""Simulated devices: how long a client's work takes, and when it is there to do it."""
