"""`capmoe bench --storage`."""
