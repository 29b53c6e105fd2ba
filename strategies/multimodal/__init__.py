"""The server halves of the papers on vision, audio and representations."""
