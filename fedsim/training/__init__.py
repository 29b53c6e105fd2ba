"""Local training: one client at a time in `sequential`, which is the reference, and many at once in `batched`."""
