"""Episodes to and from ATIF, Harbor's Agent Trajectory Interchange Format."""
