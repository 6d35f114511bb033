"""`capmoe bench`: the layer timed beside its baselines, and the tuning of its tiles."""
