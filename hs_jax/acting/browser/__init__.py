"""Chromium in a sandbox of its own, driven from the host."""
