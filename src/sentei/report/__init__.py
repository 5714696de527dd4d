"""A run's records as a table and an HTML page."""
