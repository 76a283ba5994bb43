"""Multilevel optimisation of a partition, out of core and across a cluster: node moves, and contraction."""
