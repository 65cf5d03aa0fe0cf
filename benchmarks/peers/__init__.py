"""The same work here and in a peer. One file for each benchmark; `benchmarks/run.py` is the command."""
