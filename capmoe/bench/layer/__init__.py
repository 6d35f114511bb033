"""The layer and its routing, timed beside their baselines."""
