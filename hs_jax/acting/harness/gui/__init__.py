"""The space of harnesses for a browser."""
