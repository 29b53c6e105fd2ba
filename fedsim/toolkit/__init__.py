"""The helpers that the built-in methods use, so that a copy of one runs as it is. docs/python.md lists them."""
