"""A mixture-of-experts language model on real text, and its capacity sweep."""
