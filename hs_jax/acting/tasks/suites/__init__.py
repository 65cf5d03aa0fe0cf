"""Public benchmarks, one to a file. `docs/suites.md` says how each is scored."""
