"""Agent programs that we did not write, run unmodified in the sandbox."""
