"""Public benchmarks, one to a file. `docs/evaluation.md#public-benchmarks` says how each is scored."""
