"""From workdirs to a page that says which part of a harness a model depends on. Nothing here imports JAX."""
