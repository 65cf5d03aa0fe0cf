"""Keeps several processes in step, and stops them together."""
