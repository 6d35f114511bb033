"""`capmoe bench --tune`."""
