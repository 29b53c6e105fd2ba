"""A server and sites that stay up, and run the studies that are submitted and approved."""
