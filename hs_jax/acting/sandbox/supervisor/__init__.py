"""Process 1 of a sandbox: runs commands, relays connections to the host, and enforces the limits.

It runs on the sandbox's own Python (3.8 or later) or on the portable one, so it uses the standard library alone, and
only modules that import in no time: `signal` and `ctypes` would add half to a start, their C parts nothing.
`layout.py` sends it these modules as one program.
"""
