"""A site's half of boosted trees, and the ensemble that they grow."""
