"""`capmoe bench --storage`: benchmarks of experts that are served from a file."""
