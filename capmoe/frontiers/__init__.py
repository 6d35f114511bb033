"""Measuring a trained model: what it drops at each cost, and what that does to its loss."""
