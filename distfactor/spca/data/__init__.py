"""Input data for sparse PCA."""
