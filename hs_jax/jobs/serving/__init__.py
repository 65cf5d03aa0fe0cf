"""`hs-jax serve`: the proxy by itself."""
