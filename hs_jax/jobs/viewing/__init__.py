"""`hs-jax episodes`: stored episodes and SFT rows, as the model sees them."""
