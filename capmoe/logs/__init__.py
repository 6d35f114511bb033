"""A frontier from logged routes, with no model."""
