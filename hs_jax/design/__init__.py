"""The space of harness configurations, and the paper's sets within it."""
