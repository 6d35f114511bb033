"""Which experts share a pool."""
