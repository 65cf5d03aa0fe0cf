"""The embedded JAX engine."""
