"""Exact search for the rows of a node table that have the largest cosine or inner product with a query."""
