"""Placement for locality: a second copy of a graph's tiles, in an order of the nodes that keeps neighbours together."""
