"""Papers on optimization, each a federation of one."""
