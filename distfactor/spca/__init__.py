"""Sparse principal components: with a fixed number of non-zero loadings, or with exactly uncorrelated scores."""
