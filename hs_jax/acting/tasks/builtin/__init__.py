"""Generated workspace tasks, which need no download."""
