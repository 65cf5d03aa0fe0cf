"""What a run measures, shows and warns of."""
