"""Bytes in and out: the user's text files, our logs, buckets, and a model's files."""
