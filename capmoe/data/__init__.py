"""Reads text files and token shards, and cuts them into batches."""
