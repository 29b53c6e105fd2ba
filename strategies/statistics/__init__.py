"""Textbook statistics whose federated form is exact: the sites send sums, and the result is the pooled one."""
