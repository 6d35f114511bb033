"""`capmoe bench` and `capmoe check`: benchmarks, tile tuning and correctness checks on a GPU."""
