"""Spectral bisection of one subgraph, and the stopping rules."""
