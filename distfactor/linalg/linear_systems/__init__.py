"""Solvers for the linear systems of random walks."""
