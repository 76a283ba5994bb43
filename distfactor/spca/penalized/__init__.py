"""Sparse PCA with an L1 penalty: EUSPCA and the Fantope relaxation."""
