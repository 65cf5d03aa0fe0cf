"""A run's folder: what lies where, how it is read, and who may write it."""
