"""Measuring a trained model: what it drops at each cost, and what that does to its loss.

`measure` runs the model and returns a `Point` of counts. The curves, the tables, the plots and the
verdict are computed from counts alone.
"""
