"""Whether a run fits a TPU slice or GPUs, worked out without them and without weights."""
