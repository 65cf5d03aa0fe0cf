"""The hs-jax command: parse, call, print."""
