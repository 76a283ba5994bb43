"""Singular vectors and varimax factors of a graph."""
