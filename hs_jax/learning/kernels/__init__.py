"""Tree attention and grouped matmuls for each kind of device. Start at `choice.py`."""
