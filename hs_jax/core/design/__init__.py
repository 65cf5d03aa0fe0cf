"""The space of harness configurations, the paper's sets within it, and balanced sets for any other space."""
