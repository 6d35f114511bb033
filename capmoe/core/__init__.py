"""Capacity arithmetic, checks, options and records: what every other part shares."""
