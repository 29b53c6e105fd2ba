"""A site's half of the tests of independence. Only `client` needs torch."""
