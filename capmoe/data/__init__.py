"""Text and tokens as people have them, cut into batches."""
