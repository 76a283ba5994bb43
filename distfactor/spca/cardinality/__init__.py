"""Sparse PCA with a fixed number of non-zero loadings."""
