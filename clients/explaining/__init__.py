"""The sites' half of xFedAlign and its baselines. They answer queries beside any client, and train nothing."""
