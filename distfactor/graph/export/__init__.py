"""The export of a graph: as a table of edges, to NetworkX and igraph, and as GraphML."""
