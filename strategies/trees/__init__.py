"""The server's half of boosted trees."""
