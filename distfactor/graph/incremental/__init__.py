"""Loading that reuses earlier work: the edge cache of a sliding window, and the addition of edges to a store."""
