"""The sums that a site makes for each statistic."""
