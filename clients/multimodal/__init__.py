"""Papers on vision, audio and representations, each a federation of one."""
