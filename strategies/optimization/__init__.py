"""The server halves of the papers on optimization."""
