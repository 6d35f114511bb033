"""Logits to slots and a row plan. `stage` launches the others in order."""
