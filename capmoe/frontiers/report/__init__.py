"""A frontier as files: CSV tables, a plot, and one HTML page."""

FILES = ("frontier.csv", "layers.csv", "frontier.png", "report.html")
