"""Papers on language models, each a federation of one."""
