"""Partitioned tables of nodes, and joins, sorts and selections on them."""
