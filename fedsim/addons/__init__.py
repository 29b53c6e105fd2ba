"""Privacy, compression and simulated bad clients: options that wrap any strategy for which they are sound."""
