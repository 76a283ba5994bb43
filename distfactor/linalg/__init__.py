"""Linear operators, eigensolvers, linear system solvers, the truncated SVD and varimax, all on tall matrices."""
