"""Covariance matrices: in memory, from row blocks and from tiles."""
