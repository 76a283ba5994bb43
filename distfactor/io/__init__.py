"""Tabular input, for edges, seeds and sparse PCA data."""
