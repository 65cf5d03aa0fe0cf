"""What the launch scripts learn from a command line before anything is paid for. Nothing here imports JAX."""
