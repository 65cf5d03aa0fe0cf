"""Running episodes: one, or a batch of them."""
