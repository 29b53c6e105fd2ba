"""The `ray` runtime. Importing this package, or any module of it, does not import Ray."""
