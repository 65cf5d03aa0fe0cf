"""Arms x seeds: many runs under one protocol, and what they show together."""
