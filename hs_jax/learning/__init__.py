"""The learning side: the model, its sampler and its update. It starts no process."""
