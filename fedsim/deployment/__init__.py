"""A scenario on real machines: the kits, the server, the sites, and a rehearsal of them all on loopback."""
