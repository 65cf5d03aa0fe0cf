"""Running episodes on a Ray cluster. Start at `pool.py`."""
