"""The server halves of the papers on language models."""
