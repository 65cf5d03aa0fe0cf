"""A pod for each sandbox. The trainer talks only to the API server, so it may run outside the cluster."""
