"""The push solver, which finds a community in time that depends on its volume and not on the size of the graph."""
