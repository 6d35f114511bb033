"""Rows through their experts and back. `stage` launches the others in order."""
