"""The acting side: from a task and a harness to a graded episode. It never imports JAX."""
