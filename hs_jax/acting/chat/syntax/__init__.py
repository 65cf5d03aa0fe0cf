"""The ways in which models write a tool call. `dialect.py` finds the one that a chat template writes."""
