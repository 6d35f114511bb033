"""A mapped file, and the page cache behind it."""
